"""Tuned array code for products, convolution, pooling and attention. It knows nothing of layers."""
