"""The search, sorting and suppression that each device does."""
