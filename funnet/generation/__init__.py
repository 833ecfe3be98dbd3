"""`generate`: a trained network, rewritten to take one token at a time."""
