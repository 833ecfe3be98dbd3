"""Data sets: MNIST in the forms that people have it, the sample that ships with funnet, and tables."""

from funnet.datasets.digits import mnist, mnist_sample
from funnet.datasets.splits import hold_out
from funnet.datasets.tables import table

__all__ = ["hold_out", "mnist", "mnist_sample", "table"]
