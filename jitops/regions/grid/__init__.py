"""How images lie in memory, and which of their elements are neighbours."""
