"""Each example's own gradient: how a network shows it, and what is measured of it."""
