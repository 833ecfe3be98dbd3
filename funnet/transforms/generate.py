"""`generate`: its arguments, the compiled loop, and the choice of each token."""

from collections.abc import Iterable
from dataclasses import field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Cursor, Layer, LayerError, Tree, Weights, describe
from funnet.core.decoding import CANNOT, after_step, decode_pass, with_room
from funnet.core.layer import require_layer
from funnet.core.mode import require_key
from funnet.core.part import locating, output_like
from funnet.core.state import Static, record
from funnet.ops.native import choice, with_kernels
from funnet.transforms.decodable import require_decodable
from funnet.transforms.lora import without_adapters
from funnet.utils.arguments import positive_number, real_number, require_arrays, whole_number
from funnet.utils.errors import MISMATCHES
from funnet.utils.foreign import as_arrays
from funnet.utils.gradients import ShapeTree, abstract, is_float, wide
from funnet.utils.jit import compiled, known
from funnet.utils.padded import Padded, at_the_front, is_padded, moved, values_of
from funnet.validation.inputs import is_array, real_values

# Lengths are rounded up to multiples of these, so that calls of similar lengths share one compiled program.
_PROMPT_COLUMNS, _NEW_COLUMNS = 16, 64


def generate(
    net: Layer,
    weights: Weights,
    ids: Any,
    *,
    steps: int,
    context: Any = None,
    temperature: float = 0.0,
    key: jax.Array | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: int | Iterable[int] | None = None,
) -> jax.Array:
    """Continue prompts with a language model, and return the new token ids in the shape `(batch, steps)`.

    You get the same tokens as from running the network on the whole sequence for each new token, but earlier
    steps are not computed again. If that is not possible for some layer, the error gives its path.

    A logit of −∞ rules its token out, and tokens with +∞ share all the probability. NaN, or a row that rules
    every token out, raises an error. Under your own `jit` it gives tokens of −1 instead. A recurrent layer
    with `carry=True` must start from `None` or from the context.

    Args:
        net: A network that maps ids `(batch, time)` to the next token's logits, either for every step or only
            for the last.
        ids: The prompts, of shape `(batch, time)`. Give prompts of unequal length as a list of lists, or as
            `Padded`.
        steps: The number of tokens to generate for each prompt.
        context: For a network of `(context, ids)`, such as an encoder with a decoder. It may be any pytree
            of arrays or `Padded`, or a list of lists of ids. Layers that read the context alone run once.
        temperature: Tokens are drawn from `softmax(logits / temperature)`. At 0, the likeliest is taken.
        key: The random key for those draws. It is needed if the temperature is above 0.
        top_k: Draw only from this many of the likeliest tokens.
        top_p: Draw only from the smallest set of likeliest tokens whose probabilities add up to this.
        stop: One or several ids that end a sequence. The rest of its row repeats the id that ended it.

    Examples:
        >>> import funnet as fn
        >>> net = fn.embedding(50, 8) >> fn.attention(2, causal=True, rotary=10000.0) >> fn.dense(50)
        >>> weights = net.init(jax.random.key(0), np.zeros((1, 4), int))
        >>> generate(net, weights, [[7, 8, 9], [5]], steps=10).shape
        (2, 10)
    """
    require_layer(net, "the network")
    require_arrays(weights)
    steps, prompts = whole_number(steps, "steps"), _prompts(ids)
    sampler, stops = _sampler(temperature, key, top_k, top_p), _stops(stop)
    lengths = known(prompts.mask)
    longest = prompts.mask.shape[1] if lengths is None else int(lengths.sum(axis=1).max())
    columns, room = _rounded_up(longest, _PROMPT_COLUMNS), _rounded_up(steps, _NEW_COLUMNS)
    context = _stacked(as_arrays(context)) if isinstance(context, list) else as_arrays(context)
    if not all(map(is_array, jax.tree.leaves(context))):
        raise TypeError(f"the context must be arrays, Padded, or a list of lists, not {describe(context)}")
    batch = 1 if context is None else len(prompts.mask)  # With no context, one trace serves every batch.
    rank = _rank_of_logits(net, weights, context, batch, longest, steps, columns + room)
    aligned, first = _ending_together(prompts, columns)
    tokens, saw_nan, vocabulary = _decode(
        net, choice().instruction_set, room, rank, weights, context, aligned, first, steps, sampler, stops
    )
    if (stops >= vocabulary.value).any():
        raise ValueError(
            f"the stop id {stops.max()} can never come, since the network scores only the ids 0 to "
            f"{vocabulary.value - 1}; take the id from this model's own tokenizer"
        )
    given = real_values(prompts.values, prompts.mask)
    if given is not None and (known(saw_nan) or given.min() < 0 or given.max() >= vocabulary.value):
        _require_in_table(net, weights, context, batch, given)
    if known(saw_nan):
        _require_in_table(net, weights, context, batch, np.asarray(tokens[:, :steps]))
        raise ValueError(
            "the network's logits hold NaN, or are all -inf; fn.probe can find the layer at fault"
        )
    return jnp.where(saw_nan, -1, tokens[:, :steps])  # Under the caller's `jit`, nothing can be raised.


@record
class Sampler:
    """Without a key it is greedy. Otherwise it draws from `softmax(logits / temperature)`, cut as asked."""

    key: jax.Array | None
    temperature: float
    top_p: float | None
    top_k: int | None = field(metadata={"static": True})

    def __call__(self, logits: jax.Array, step: jax.Array | int) -> jax.Array:
        if self.key is None:
            return jnp.argmax(logits, axis=-1).astype(jnp.int32)
        key, logits = jax.random.fold_in(self.key, step), logits.astype(wide(logits.dtype))
        if self.top_k is None and self.top_p is None:
            return jax.random.categorical(key, self._tempered(logits)).astype(jnp.int32)
        vocabulary = logits.shape[-1]
        logits, tokens = jax.lax.top_k(logits, min(self.top_k or vocabulary, vocabulary))
        logits = self._tempered(logits)  # Only now, since a huge temperature would make them all equal.
        if self.top_p is not None:  # The likeliest tokens stay, up to the one with which they reach `top_p`.
            chances = jax.nn.softmax(logits)
            logits = jnp.where(jnp.cumsum(chances, axis=-1) - chances < self.top_p, logits, -jnp.inf)
        chosen = jax.random.categorical(key, logits)
        return jnp.take_along_axis(tokens, chosen[:, None], axis=-1)[:, 0].astype(jnp.int32)

    def _tempered(self, logits: jax.Array) -> jax.Array:
        """`(logits − the largest) / temperature`. Where that is ∞ − ∞, 0 / 0 or ∞ / ∞, it is the limit."""
        largest = logits.max(axis=-1, keepdims=True)
        gaps = jnp.where(logits == largest, 0, logits - largest)
        return jnp.where((gaps == 0) | jnp.isinf(gaps), gaps, gaps / self.temperature)


class _Progress(NamedTuple):
    """`tokens` has `length` columns so far, and `state` all that came before the last of them."""

    length: jax.Array
    tokens: jax.Array
    state: Tree
    saw_nan: jax.Array


@compiled(fixed=1, static_argnames=("kernels", "room", "rank"))
def _decode(
    net: Layer,
    kernels: str | None,
    room: int,
    rank: int,
    weights: Weights,
    context: Tree,
    ids: jax.Array,
    first: jax.Array,
    steps: jax.Array,
    sampler: Sampler,
    stops: jax.Array,
) -> tuple[jax.Array, jax.Array, Static[int]]:
    """The new tokens, whether any chances were NaN, and the number of logits.

    `rank` is that of the network's output. `kernels` is here so that a change compiles anew.
    """
    (net, weights), (batch, columns) = without_adapters(net, weights), ids.shape
    require_decodable(net, abstract(weights), abstract(context), batch, columns + room)

    def read(ids: jax.Array, column: jax.Array | int, state: Tree) -> tuple[jax.Array, Tree]:
        """The logits after these ids, and what the layers keep of them."""
        positions = column + jnp.arange(ids.shape[1], dtype=jnp.int32)[None] - first[:, None]
        at = Cursor(positions, column, _columns=0 if state is None else columns + room, _only_last=rank == 3)
        y, new = decode_pass(net, weights, ids, state, at, context)
        if y.ndim != rank:
            raise LayerError(f"{CANNOT}: some decode drops or adds an axis, so the logits are {describe(y)}")
        return y[:, -1] if rank == 3 else y, new

    def has_stopped(progress: _Progress) -> jax.Array:
        return jnp.isin(progress.tokens[:, progress.length - 1], stops)

    def step(progress: _Progress) -> _Progress:
        length, tokens, state, saw_nan = progress
        latest, column, is_over = tokens[:, length - 1], columns + length - 1, has_stopped(progress)
        logits, new = with_kernels(lambda: read(latest[:, None], column, state))
        tokens = tokens.at[:, length].set(jnp.where(is_over, latest, sampler(logits, length)))
        saw_nan |= (has_no_choice(logits) & ~is_over).any()
        return _Progress(length + 1, tokens, after_step(state, new, column), saw_nan)

    logits, new = with_kernels(lambda: read(ids, 0, None))
    tokens = jnp.zeros((batch, room), jnp.int32).at[:, 0].set(sampler(logits, 0))
    start = _Progress(jnp.int32(1), tokens, with_room(new, columns + room), has_no_choice(logits).any())
    end = jax.lax.while_loop(lambda now: (now.length < steps) & ~has_stopped(now).all(), step, start)
    return end.tokens[:, jnp.minimum(jnp.arange(room), end.length - 1)], end.saw_nan, Static(logits.shape[-1])


def _prompts(ids: Any) -> Padded:
    """The prompts with a mask, in any of the forms that they may take."""
    ids = _stacked(as_arrays(ids))
    values = values_of(ids, needs_time=True)
    if not (
        getattr(values, "ndim", 0) == 2 and values.shape[0] != 0 and jnp.issubdtype(values.dtype, jnp.integer)
    ):
        raise TypeError(
            "the prompts must be integer ids of the shape (batch, time), Padded, or a list of lists, "
            f"not {describe(ids)}; write one prompt as [ids]"
        )
    mask = ids.mask if is_padded(ids) else np.ones(values.shape, bool)
    if (real := known(mask)) is not None and not real.any(axis=1).all():
        raise ValueError(f"prompt {real.any(axis=1).argmin()} is empty; start it with at least one token")
    return Padded(values, mask)


def _stacked(ids: Any) -> Any:
    """A list of lists as `Padded`, and anything else as it is."""
    if isinstance(ids, list | tuple) and ids and all(np.ndim(row) == 1 for row in ids):
        return Padded.stack(ids) if any(map(len, ids)) else np.zeros((len(ids), 0), int)
    return ids


@partial(jax.jit, static_argnums=1)
def _ending_together(prompts: Padded, columns: int) -> tuple[jax.Array, jax.Array]:
    """The ids with all their padding in front, and the column of each prompt's first."""
    values, mask = (jnp.pad(each, ((0, 0), (0, columns))) for each in (prompts.values, prompts.mask))
    aligned = moved(values.astype(jnp.int32), mask, at_the_front(mask)[:, ::-1])
    return aligned[:, -columns:], columns - mask.sum(axis=1, dtype=jnp.int32)


def _sampler(temperature: float, key: jax.Array | None, top_k: int | None, top_p: float | None) -> Sampler:
    if not real_number(temperature, "temperature", 0):
        if top_k is not None or top_p is not None:
            raise ValueError("top_k and top_p narrow a random draw, so they need a temperature above 0")
        return Sampler(None, 0.0, None, None)
    if key is None:
        raise ValueError(
            "a temperature above 0 draws at random, so it needs a key, such as jax.random.key(0)"
        )
    require_key(key)
    top_p = None if top_p is None else real_number(positive_number(top_p, "top_p"), "top_p", 0, 1)
    top_k = None if top_k is None else whole_number(top_k, "top_k")
    return Sampler(key, min(float(temperature), float(np.finfo(np.float32).max)), top_p, top_k)


def _stops(stop: Any) -> np.ndarray:
    given = (
        [] if stop is None else [stop] if isinstance(stop, str) or not isinstance(stop, Iterable) else stop
    )
    return np.array([whole_number(each, "a stop token's id", 0) for each in given], np.int64)


def _rank_of_logits(
    net: Layer, weights: Weights, context: Tree, batch: int, longest: int, steps: int, rounded: int
) -> int:
    """Refuse a network that gives no logits, or could not take the whole sequence, as for lack of positions.

    The rounded length is tried first, since many calls share its trace.
    """
    if isinstance(y := _output_at.eval_shape(net, (batch, rounded), weights, context).value, LayerError):
        y = _output_at.eval_shape(net, (batch, longest + steps - 1), weights, context).value
    if isinstance(y, LayerError):
        given = "as a plain array with no context"
        given = given if context is None else f"with {batch} prompts and the context {describe(context)}"
        reason = f"on a prompt of {longest} tokens and {steps} steps, {given}: {y.reason}"
        raise LayerError(reason, y.path, y.name)
    if not (getattr(y.tree, "ndim", 0) in (2, 3) and is_float(y.tree)):
        raise LayerError(
            "generate needs a network that gives logits, as (batch, time, vocabulary) or "
            f"(batch, vocabulary), but this one gives {describe(y.tree)}"
        )
    return y.tree.ndim


@compiled(fixed=2)
def _output_at(net: Layer, shape: tuple[int, int], weights: Weights, context: Tree) -> Static[Any]:
    """The shapes of the output for ids of this shape, or the error that it gives."""
    try:
        located = locating(net, errors=(*MISMATCHES, AssertionError, AttributeError))
        x = _input(context, jax.ShapeDtypeStruct(shape, jnp.int32))
        return Static(ShapeTree.of(output_like(located, weights, x)))
    except LayerError as error:
        return Static(LayerError(error.reason, error.path, error.name))  # Its traceback would hold `net`.


def _require_in_table(net: Layer, weights: Weights, context: Tree, batch: int, ids: np.ndarray) -> None:
    """Compiled, an embedding can only answer an id out of range with NaN. Here it sees the values."""
    for extreme in ids.min(), ids.max():
        jax.eval_shape(partial(locating(net), x=_input(context, np.full((batch, 1), extreme))), weights)


def _input(context: Tree, ids: Any) -> Tree:
    return ids if context is None else (context, ids)


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def has_no_choice(logits: jax.Array) -> jax.Array:
    """For each row, whether its chances are NaN: a logit is NaN, or all of them are −∞."""
    return jnp.isnan(logits).any(axis=-1) | jnp.isneginf(logits).all(axis=-1)
