"""All that stands between a caller and a layer's formula: checks of shapes, casts, and `Padded`."""
