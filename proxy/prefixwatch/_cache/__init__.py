"""What a provider's cache does with a prompt, and what a loss costs."""
