"""Masks made from each element's surroundings: morphology, maxima and boundaries."""
