"""Sizes that may be symbolic, as a batch is under `jax.export`.

Such a size is no Python integer. So read a batch as `x.shape[0]`, and never as `len(x)`.
"""

from typing import Any

import jax

_USUAL_BATCH = 32


def expected_size(size: Any) -> int:
    """`size`, or a usual batch if it is symbolic. It may choose among ways to one result, and no more."""
    return _USUAL_BATCH if jax.export.is_symbolic_dim(size) else size
