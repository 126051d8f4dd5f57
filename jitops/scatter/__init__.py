"""Scatter and segments."""

__all__: list[str] = []
