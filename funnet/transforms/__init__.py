"""Functions from a network to another network."""
