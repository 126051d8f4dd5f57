"""Tables of the pairs of labels that overlap or touch."""
