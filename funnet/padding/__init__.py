"""Sequences of unequal length: `Padded`, arithmetic on its masks, and the rules by which layers take it."""
