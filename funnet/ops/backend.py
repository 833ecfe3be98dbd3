"""The one place that chooses between a kernel's form for the CPU and its form for a GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal

import jax

# JAX keeps this value in its cache keys, so a program that was traced for one back end never serves another.
_FORCED = jax.make_user_context(default_value=None)
_USUAL_BATCH = 32


def backend(name: Literal["cpu", "gpu"]) -> AbstractContextManager[Any]:
    """A context in which every kernel takes its form for this back end, on any device and at any size."""
    if name not in ("cpu", "gpu"):
        raise ValueError(f"the back end must be 'cpu' or 'gpu', not {name!r}")
    return _FORCED(name)


def choose(*args: Any, cpu: Callable[..., Any], gpu: Callable[..., Any], is_small: bool = False) -> Any:
    """Run the form for the platform that the program is lowered for.

    The GPU's form is the plainer one, so the CPU takes it too for work that `is_small`.
    """
    if _FORCED.value == "cpu":
        return cpu(*args)
    if _FORCED.value == "gpu" or is_small:
        return gpu(*args)
    return jax.lax.platform_dependent(*args, cpu=cpu, default=gpu)


def expected_size(size: Any) -> int:
    """`size`, or a usual batch if it is symbolic. It may choose among ways to one result, and no more.

    Under `jax.export`, a batch is no Python integer. So read it as `x.shape[0]`, and never as `len(x)`.
    """
    return _USUAL_BATCH if jax.export.is_symbolic_dim(size) else size
