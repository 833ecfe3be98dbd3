"""`check`: each layer's backward against autodiff and finite differences."""
