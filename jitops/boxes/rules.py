"""Scalar rules for boxes."""

__all__: list[str] = []
