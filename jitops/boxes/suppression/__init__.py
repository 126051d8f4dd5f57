"""Turning overlapping candidates into detections."""
