"""Images as planes of bits."""
