"""Data sets: MNIST in the forms that people have it, the sample that ships with funnet, and tables."""

from funnet.datasets.digits import mnist, mnist_sample
from funnet.datasets.encoding import fit_encoding
from funnet.datasets.matching import read_features
from funnet.datasets.splits import hold_out
from funnet.datasets.tables import table

__all__ = ["fit_encoding", "hold_out", "mnist", "mnist_sample", "read_features", "table"]
