"""Features pooled from the inside of boxes."""
