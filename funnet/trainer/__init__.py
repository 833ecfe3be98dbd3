"""Backpropagation through a network and its loss, the training loop, and evaluation."""
