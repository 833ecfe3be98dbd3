"""`native`: the rewrite onto the C++ kernels in `native/`, and a plain definition of each kernel."""
