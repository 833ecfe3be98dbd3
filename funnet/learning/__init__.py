"""Backpropagation, the training loop, evaluation and saved weights."""
