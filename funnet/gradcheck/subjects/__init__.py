"""Code in JAX, NumPy or PyTorch, as the functions of arrays that the engine judges."""
