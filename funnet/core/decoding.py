"""Taking a sequence one step at a time, as `generate` does.

The prompts are padded in front, so that they all end in one column. The first pass takes them whole, and each
later pass takes one step. Between the passes a layer has a *decode state*, such as attention's KV cache.

A layer whose whole input comes from the context runs only in the first pass, and its output is its state.
"""

from collections.abc import Callable
from dataclasses import field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from funnet.core.context import as_context, is_context, with_context
from funnet.core.layer import Layer
from funnet.core.mode import Mode
from funnet.core.state import record
from funnet.utils.errors import MISMATCHES, Found, LayerError, describe, quote
from funnet.utils.gradients import ShapeTree
from funnet.utils.padded import is_padded
from funnet.utils.trees import Cache, PartKey, Tree, Weights, join

CANNOT = "generate cannot take it one step at a time"
_STATIC = {"static": True}

Examiner = Callable[[str, Layer, Callable[[Tree], tuple[Tree, Tree]], Tree], tuple[Tree, Tree]]
"""`(path, layer, run, x)` to `run(x)`. It is called for each layer, in a pass that is only traced."""


@record
class Cursor:
    """Tells a layer's `decode` where its input lies in the sequences.

    Attributes:
        positions: The number of each step in its own sequence, as `(batch, time)`. It is negative on the
            padding in front of a short prompt, where the input may hold anything.
        column: How many steps came before this input, with the padding counted.
        from_context: For each array or `Padded` of the input, whether it comes from `generate`'s context
            alone. Those are whole, and the same in every pass.
    """

    positions: jax.Array
    column: jax.Array | int = 0
    from_context: tuple[bool, ...] = field(default=(), metadata=_STATIC)
    _columns: int = field(default=0, metadata=_STATIC)
    _only_last: bool = field(default=False, metadata=_STATIC)
    _path: str = field(default="", metadata=_STATIC)
    _examiner: Examiner | None = field(default=None, metadata=_STATIC)

    @property
    def mask(self) -> jax.Array:
        """Which steps are real."""
        return self.positions >= 0

    @property
    def key_positions(self) -> jax.Array:
        """The positions of all the steps that attention may read, for a bias with a value for each.

        In the prompt's pass they are `positions`. Later there is one for every column, past or future.
        """
        if not self._columns:
            return self.positions
        return self.positions[:, :1] - self.column + jnp.arange(self._columns, dtype=jnp.int32)[None]


@record
class Appended:
    """Marks an array in a decode state that gains a row for each step, as a KV cache does.

    The steps are on the last axis but one. `decode` returns only the new ones, so that no step copies the
    rest. It gets back an `Appended` whose `.values` have a row for every column. The earlier real steps are
    the rows from `at.column - at.positions[:, 0]` up to `at.column`. The current step is not among them.

    With a `window`, there are at most that many rows. Column c is then at row `c % rows`, until a later one
    takes its place.
    """

    values: Any
    window: int | None = field(default=None, metadata=_STATIC)


@record
class Held:
    """Marks arrays in a decode state that never change after the prompt's pass, so that no step copies them.

    Read them as `.values`, and return the `Held` as it came.
    """

    values: Any


def decode_pass(
    net: Layer, weights: Weights, x: Tree, state: Tree, at: Cursor, context: Tree = None
) -> tuple[Tree, Tree]:
    """`decode_layer` for a whole network, of `x` or of `(context, x)`. Errors name the layer at fault."""
    try:
        with with_context(context):
            return decode_layer(net, weights, x if context is None else (context, x), state, at)
    except Found as found:
        raise found.args[0] from found.__cause__


def decode_layer(
    layer: Layer, weights: Weights, x: Tree, state: Tree, at: Cursor, key: PartKey = "", is_last: bool = True
) -> tuple[Tree, Tree]:
    """Decode by the layer's own `decode`, or else by its forward, with each part decoding in its place."""
    inputs = jax.tree.leaves(x, is_leaf=is_padded)
    from_context = tuple(map(is_context, inputs))
    at = replace(
        at, from_context=from_context, _path=join(at._path, key), _only_last=at._only_last and is_last
    )

    def run(x: Tree) -> tuple[Tree, Tree]:
        if layer.independent == "steps" and not (layer.parts and any(from_context)):
            return layer(weights, needed(x, at)), ()
        if layer.decode is None:
            return _by_forward(layer, weights, x, state, at)
        result = layer.decode(weights, x, state, at)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"decode must return the pair (y, state), but returned {describe(result)}")
        y, new = result[0], () if result[1] is None else result[1]
        if state is not None and _fixed_shapes(new) != _fixed_shapes(state):
            raise TypeError(
                f"decode turns the state {describe(state)} into {describe(new)}; its shapes and dtypes must "
                "stay the same, so wrap an array that grows in fn.Appended"
            )
        return y, new if state is None else _map_marked(Held, lambda held: Held(None), new)

    try:
        if inputs and all(from_context):
            return _once(layer, weights, x, state, at)
        if any(is_padded(each) and not is_context(each) for each in inputs):
            raise LayerError(
                "it is given Padded, but generate does the padding itself, and passes plain arrays; only "
                "what comes from context= by way of layers alone may be Padded"
            )
        return run(x) if at._examiner is None else at._examiner(at._path, layer, run, x)
    except LayerError as error:
        path, name = join(at._path, error.path or ""), error.name or layer.name
        raise Found(LayerError(f"{CANNOT}: {error.reason}", path, name)) from error.__cause__
    except (*MISMATCHES, AssertionError, AttributeError) as error:
        raise Found(LayerError(f"{CANNOT}: it fails with {quote(error)}", at._path, layer.name)) from error


def _once(layer: Layer, weights: Weights, context: Tree, state: Held | None, at: Cursor) -> tuple[Tree, Held]:
    """A layer that reads the context alone. It runs forward as usual, so there is nothing to examine."""
    if state is not None:
        return as_context(state.values), Held(None)
    if at._examiner is not None:
        return as_context(jax.tree.map(jnp.zeros_like, jax.eval_shape(layer, weights, context))), Held(None)
    y = as_context(layer(weights, context))
    return y, Held(y)


def _by_forward(layer: Layer, weights: Weights, x: Tree, state: Tree, at: Cursor) -> tuple[Tree, Tree]:
    """The state has a list for each part, with an entry for each of its calls."""
    is_stepwise = all(part.independent == "steps" for part in layer.parts.values())
    if layer.rebuild is None or (is_stepwise and at._examiner is None and not any(at.from_context)):
        return layer(weights, x), ()
    new, trace = dict[str, list[Tree]](), get_opaque_trace_state()

    def forward(key: str, part: Layer, weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        calls = new.setdefault(key, [])
        own = None if state is None else state[key][min(len(calls), len(state[key]) - 1)]
        y, own = decode_layer(part, weights, x, own, at, key, is_last=False)
        if jax.tree.leaves(own) and trace != get_opaque_trace_state():
            raise LayerError(f"it calls {part.name} inside a scan, jit or vmap, so it needs its own decode")
        if trace == get_opaque_trace_state() or not calls:  # A scan may trace a part twice, with no state.
            calls.append(own)
        return y, ()

    parts = {key: part.replace(forward=partial(forward, str(key), part)) for key, part in layer.parts.items()}
    return layer.rebuild(parts)(weights, x), new


def needed(x: Tree, at: Cursor) -> Tree:
    """`x`, or its last step if nothing reads the others' outputs. That spares most of a prompt's logits."""
    return x[:, -1:] if at._only_last and getattr(x, "ndim", 0) == 3 else x


def examined(layer: Layer, at: Cursor) -> Layer:
    """`layer`, for a `decode` that only runs it forward. It is still examined, as any other part is."""
    if (examiner := at._examiner) is None:
        return layer
    opaque = layer.replace(forward=layer.forward)

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        return examiner(at._path, opaque, lambda x: (layer(weights, x, mode), ()), x)

    return layer.replace(forward=forward)


def with_room(state: Tree, columns: int) -> Tree:
    """The state after the first pass, with room for this many columns in all."""

    def widened(entry: Appended) -> Appended:
        (*others, used, _), rows = entry.values.shape, min(entry.window or columns, columns)
        if used > rows:
            return replace(entry, values=jnp.roll(entry.values[..., -rows:, :], used, axis=-2))
        return replace(
            entry, values=jnp.pad(entry.values, [(0, 0)] * len(others) + [(0, rows - used), (0, 0)])
        )

    return _map_marked(Appended, widened, state)


def after_step(state: Tree, new: Tree, column: jax.Array | int) -> Tree:
    """The state after a later pass, which returned `new`. XLA writes the one new column in place."""

    def update(old: Any, new: Any) -> Any:
        if not isinstance(old, Appended):
            return old if isinstance(old, Held) else new
        row = column % old.values.shape[-2]
        return replace(old, values=jax.lax.dynamic_update_slice_in_dim(old.values, new.values, row, axis=-2))

    return jax.tree.map(update, state, new, is_leaf=lambda node: isinstance(node, Appended | Held))


def _fixed_shapes(state: Tree) -> ShapeTree:
    return ShapeTree.of(_map_marked(Appended | Held, lambda marked: None, state))


def _map_marked(kind: Any, f: Callable[[Any], Any], state: Tree) -> Tree:
    """`state`, with `f(entry)` for each entry of this kind."""
    return jax.tree.map(
        lambda each: f(each) if isinstance(each, kind) else each,
        state,
        is_leaf=lambda node: isinstance(node, kind),
    )
