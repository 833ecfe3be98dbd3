"""Tuned array code for convolution and pooling. It knows nothing of layers."""
