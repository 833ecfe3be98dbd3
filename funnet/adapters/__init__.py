"""Low-rank adapters (LoRA): which kernels get one, its backward, and the network around them."""
