"""A public call's way in and out: converting arguments, checking them, and replaying plans."""
