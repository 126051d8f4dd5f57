"""The engines that make both devices' loops from a rule: elementwise, index, row and fold."""
