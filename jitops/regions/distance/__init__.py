"""Exact Euclidean distances."""
