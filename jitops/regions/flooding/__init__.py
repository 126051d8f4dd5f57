"""The watershed."""
