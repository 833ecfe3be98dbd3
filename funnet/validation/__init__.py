"""All that stands between a caller and a layer's formula: checks of shapes, casts, and `Padded`.

The names here are the arguments of `guarded`: the forms that it `takes`, and its rules for `padding`.
"""

from funnet.validation.inputs import arrays, floats, ids, tuple_of
from funnet.validation.padding import (
    averaged,
    from_the_first_step,
    maximized,
    merged,
    stepwise,
    to_the_last_step,
    with_mask,
)

__all__ = [
    "arrays",
    "averaged",
    "floats",
    "from_the_first_step",
    "ids",
    "maximized",
    "merged",
    "stepwise",
    "to_the_last_step",
    "tuple_of",
    "with_mask",
]
