"""Plumbing that knows nothing of layers: pytrees, errors, users' arrays, `Padded`, `jit` and jaxprs."""
