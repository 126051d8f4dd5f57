"""Connected components, by union-find over runs."""
