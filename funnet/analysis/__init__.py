"""Reports about a network, built on `rewrite`."""
