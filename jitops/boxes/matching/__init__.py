"""Pairing boxes: anchors with their targets, and rows of a cost matrix with columns."""
