"""Tuned array code for convolution, pooling and attention. It knows nothing of layers."""
