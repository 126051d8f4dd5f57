"""The scatter engine: combining items into a table, and reading them from it."""
