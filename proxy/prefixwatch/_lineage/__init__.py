"""Which earlier turn a request carries on, and what it changed."""
