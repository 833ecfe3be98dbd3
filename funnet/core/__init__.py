"""The contract: layers, modes, state and paths, and the chain rule.

The words in which every layer is written are imported from here. Any other name comes from its own module.
"""

from funnet.core.building import builtin, formula
from funnet.core.decoding import Cursor
from funnet.core.functions import Backward, Decode, Forward, Init, Plain, no_weights
from funnet.core.layer import Layer
from funnet.core.mode import INFERENCE, Mode
from funnet.core.part import Part
from funnet.utils.errors import LayerError, describe
from funnet.utils.trees import Cache, PartKey, Tree, Weights

__all__ = [
    "INFERENCE",
    "Backward",
    "Cache",
    "Cursor",
    "Decode",
    "Forward",
    "Init",
    "Layer",
    "LayerError",
    "Mode",
    "Part",
    "PartKey",
    "Plain",
    "Tree",
    "Weights",
    "builtin",
    "describe",
    "formula",
    "no_weights",
]
