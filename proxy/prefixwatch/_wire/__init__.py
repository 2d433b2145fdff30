"""From the bytes of requests and replies to prompts, items and usage."""
