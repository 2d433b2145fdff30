"""Turns as totals, as JSON and in words."""
