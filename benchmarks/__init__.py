"""The asv suite, and the race against other libraries (``python -m benchmarks.race``)."""
