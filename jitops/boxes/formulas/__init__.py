"""Formulas of two boxes, and the loops that apply and differentiate them."""
