"""The overlap and suppression of instance masks, packed into bits."""
