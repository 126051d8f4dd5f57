"""Moments and normalization."""

__all__: list[str] = []
