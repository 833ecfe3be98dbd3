"""The contract: layers, modes, state and paths, and the chain rule.

The words in which every layer is written are imported from here. Any other name comes from its own module.
"""

from funnet.core.errors import LayerError, describe
from funnet.core.functions import Backward, Forward, Init, Plain
from funnet.core.layer import Layer
from funnet.core.mode import INFERENCE, Mode
from funnet.core.types import Cache, PartKey, Tree, Weights

__all__ = [
    "INFERENCE",
    "Backward",
    "Cache",
    "Forward",
    "Init",
    "Layer",
    "LayerError",
    "Mode",
    "PartKey",
    "Plain",
    "Tree",
    "Weights",
    "describe",
]
