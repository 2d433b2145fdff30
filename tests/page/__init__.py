"""The page, the admin port and the demo."""
