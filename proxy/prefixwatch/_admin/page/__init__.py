"""The built-in page: rendered on the server, with nothing fetched from outside."""
