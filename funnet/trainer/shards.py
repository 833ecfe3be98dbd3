"""How each weight is divided among the devices of a mesh, and gathered again one layer at a time.

Where the axis that divides the batch also divides a weight, each device needs the whole weight for a moment.
Left alone, XLA gathers every weight at the start of a step, keeps them for the backward pass, and sums all
the whole gradients at its end. Each device would then hold the model twice. So here each gather is made to
depend on what its layer is given, and the backward pass goes on only once a gradient is divided again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from funnet.core import Cache, Layer, Mode, Tree, Weights, describe
from funnet.core.channels import opened, sent
from funnet.core.layer import Opened, rewrite_as, tap_around, unwrapping
from funnet.layers.embedding import embedding
from funnet.transforms.lora import lora
from funnet.utils.gradients import abstract, is_float
from funnet.utils.trees import by_path, is_under, join, keys_of

Shard: TypeAlias = Callable[[str, jax.ShapeDtypeStruct], PartitionSpec | None]
"""From a weight's path and shape to the axes of the mesh that divide it."""


class _Division(NamedTuple):
    path: str
    shape: tuple[int, ...]
    axes: tuple[Any, ...]


@dataclass(frozen=True)
class Shards:
    """The division of each weight. Whatever has none is whole on every device."""

    mesh: Mesh
    divisions: tuple[_Division, ...] = ()

    @classmethod
    def chosen(cls, mesh: Mesh, shard: Shard, weights: Weights) -> Self:
        """The divisions that the user's function asks for."""
        shapes = by_path(abstract(weights)).items()
        return cls(mesh, tuple(_checked(mesh, path, like, shard(path, like)) for path, like in shapes))

    def of(self, tree: Tree) -> Tree:
        """The sharding of each array in `tree`, which may hold weights, gradients or an optimiser's state.

        An array follows the weight whose path ends its own, and whose shape ends its own. So Adam's
        `0/mu/head/kernel` follows `head/kernel`, and so does the stack of past steps that L-BFGS keeps.
        """
        divisions = {division.path: division for division in self.divisions}

        def sharding(key_path: Any, leaf: Any) -> NamedSharding:
            keys, shape = keys_of(key_path), tuple(getattr(leaf, "shape", ()))
            for start in range(len(keys) + 1):
                if division := divisions.get(join(*keys[start:])):
                    extra = len(shape) - len(division.shape)
                    if shape[extra:] == division.shape:
                        return NamedSharding(self.mesh, jax.P(*[None] * extra, *division.axes))
            return NamedSharding(self.mesh, jax.P())

        return jax.tree.map_with_path(sharding, tree)

    def held(self, tree: Tree) -> Tree:
        """`tree`, in compiled code, with XLA told how to divide it."""
        return jax.lax.with_sharding_constraint(tree, self.of(tree))

    @property
    def batch_axes(self) -> tuple[Any, ...]:
        """The axes of the mesh that share a batch."""
        return tuple(name for name in self.mesh.axis_names if name != "model")

    def needs_gathering(self, path: str) -> bool:
        """Whether the layer at `path` has a weight that is divided along one of those axes."""
        own = (division for division in self.divisions if is_under(division.path, path))
        return any(name in self.batch_axes for each in own for entry in each.axes for name in _names(entry))


def ways(mesh: Mesh | AbstractMesh, entry: Any) -> int:
    """Into how many pieces an entry of a `PartitionSpec` cuts an axis."""
    return math.prod(mesh.shape[name] for name in _names(entry))


def _names(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _checked(mesh: Mesh, path: str, like: jax.ShapeDtypeStruct, spec: Any) -> _Division:
    if spec is None:
        return _Division(path, like.shape, ())
    if not isinstance(spec, PartitionSpec):
        raise TypeError(
            f"shard must return a PartitionSpec, such as jax.P({mesh.axis_names[0]!r}), but for {path} it "
            f"returned {describe(spec)}"
        )
    axes, asked = list(spec), f"shard gave {spec} for {path}, of shape {like.shape}"
    names = [name for entry in axes for name in _names(entry)]
    if len(axes) > like.ndim:
        raise ValueError(f"{asked}, which has too few axes for that; jax.P() leaves a weight whole")
    if not set(names) <= set(mesh.axis_names) or len(set(names)) < len(names):
        raise ValueError(f"{asked}, but the mesh's axes are {mesh.axis_names}, and each may be used once")
    for size, entry in zip(like.shape, axes, strict=False):
        if size % ways(mesh, entry):
            raise ValueError(
                f"{asked}, but {size} does not divide among {ways(mesh, entry)} devices; choose another "
                "axis, or leave that weight whole with jax.P()"
            )
    return _Division(path, like.shape, tuple(axes))


def with_each_call(net: Layer, change: Callable[[str, Layer], Layer]) -> Layer:
    """`net`, with `change(path, layer)` for each layer that is called once, in order, and not its parts."""

    def view(layer: Layer) -> Layer | Opened:
        return unwrapping("tap")(layer) if layer.routing == "once" or tap_around(layer) else Opened()

    return rewrite_as(view, net, lambda path, layer: layer if view(layer).parts else change(path, layer))


def gathering_in_turn(net: Layer, shards: Shards) -> Layer:
    """`net`, in which each layer with fully sharded weights gathers them just when it needs them."""

    def change(path: str, layer: Layer) -> Layer:
        # A stack's loop already gathers one block at a time, and an embedding only the rows that it looks up.
        if (
            layer.routing == "stacked"
            or layer.made_by in (embedding, lora)
            or not shards.needs_gathering(path)
        ):
            return layer

        def held(tree: Weights) -> Weights:
            return shards.held({path: tree})[path]

        def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            return layer.forward(held(_after(x, weights)), x, mode)

        def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
            dx, grads = layer.backward(held(_after(dy, weights)), cache, dy)
            grads, messages = opened(grads)
            grads = held(grads)
            return _after(grads, dx), sent(grads, messages)

        return layer.replace(forward=forward, backward=backward)

    return with_each_call(net, change)


def _after(earlier: Tree, tree: Tree) -> Tree:
    """`tree`, which XLA cannot compute before `earlier`.

    It is chosen by a test that every float passes, though XLA cannot tell. `lax.optimization_barrier` would
    say the same, but JAX 0.10 drops that too soon on the CPU.
    """
    firsts = [leaf[(0,) * leaf.ndim] for leaf in jax.tree.leaves(earlier) if is_float(leaf) and leaf.size]
    is_ready = jnp.array([(first == first) | (first != first) for first in firsts], bool).all()
    return jax.tree.map(lambda leaf: jnp.where(is_ready, leaf, 0) if is_float(leaf) else leaf, tree)
