"""The limits and rules that an operator sets."""
