"""Boxes."""

__all__: list[str] = []
