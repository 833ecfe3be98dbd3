"""Data sets: MNIST in full, from a folder, or as the sample that ships with funnet."""

from funnet.datasets.digits import mnist, mnist_sample

__all__ = ["mnist", "mnist_sample"]
