"""Names for the pytrees that layers exchange."""

from typing import Any, TypeAlias

Tree: TypeAlias = Any
"""Arrays, nested in tuples, lists, dicts or any other container that JAX knows."""

Weights: TypeAlias = Tree
"""What `init` returns. A gradient has the same structure."""

Cache: TypeAlias = Tree
"""What `forward` keeps for `backward`."""

PartKey: TypeAlias = str | int
"""The name or position of a part in its combinator."""
