"""Measurements of each region, from its runs."""
