"""How the C++ kernels in `native/` are found, and how one comes to stand in for a JAX function."""
