"""`generate`: its arguments, and the compiled loop."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Layer, LayerError, Tree, Weights, describe
from funnet.core.arguments import positive_number, real_number, require_arrays, whole_number
from funnet.core.calls import locating
from funnet.core.compiling import compiled
from funnet.core.foreign import as_arrays
from funnet.core.gradients import abstract, is_float
from funnet.core.layer import require_layer
from funnet.core.mode import require_key
from funnet.core.state import Static
from funnet.core.tracers import known
from funnet.cpu.kernel import with_kernels
from funnet.cpu.library import choice
from funnet.generation.past import Past, updated, with_room
from funnet.generation.refusing import most_steps, require_stepping
from funnet.generation.sampling import Sampler, has_no_choice
from funnet.generation.stepping import simplified, simplified_weights, stepping
from funnet.guards.inputs import real_values
from funnet.padding.padded import Padded, at_the_front, is_padded, moved, values_of

# Lengths are rounded up to multiples of these, so that calls of similar lengths share one compiled program.
_PROMPT_COLUMNS, _NEW_COLUMNS = 16, 64


def generate(
    net: Layer,
    weights: Weights,
    ids: Any,
    *,
    steps: int,
    temperature: float = 0.0,
    key: jax.Array | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: int | Iterable[int] | None = None,
) -> jax.Array:
    """Continue prompts with a language model, and return the new token ids in the shape `(batch, steps)`.

    You get the same tokens as from running the network on the whole sequence for each new token, but earlier
    steps are not computed again. If that is not possible for some layer, the error gives its path.

    Args:
        net: A network that maps ids `(batch, time)` to the next token's logits, either for every step or only
            for the last.
        ids: The prompts, of shape `(batch, time)`. Give prompts of unequal length as a list of lists, or as
            `Padded`.
        steps: The number of tokens to generate for each prompt.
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
    _require_positions(net, longest, steps)
    columns, room = _rounded_up(longest, _PROMPT_COLUMNS), _rounded_up(steps, _NEW_COLUMNS)
    aligned, first = _ending_together(prompts, columns)
    tokens, saw_nan, vocabulary = _decode(
        net, choice().instruction_set, room, weights, aligned, first, steps, sampler, stops
    )
    if (stops >= vocabulary.value).any():
        raise ValueError(
            f"the stop id {stops.max()} can never come, since the network scores only the ids 0 to "
            f"{vocabulary.value - 1}; take the id from this model's own tokenizer"
        )
    given = real_values(prompts.values, prompts.mask)
    if given is not None and (known(saw_nan) or given.min() < 0 or given.max() >= vocabulary.value):
        _require_in_table(net, weights, given)
    if known(saw_nan):
        _require_in_table(net, weights, np.asarray(tokens[:, :steps]))
        raise ValueError(
            "the network's logits hold NaN, or are all -inf; fn.probe can find the layer at fault"
        )
    return jnp.where(saw_nan, -1, tokens[:, :steps])  # Under the caller's `jit`, nothing can be raised.


class _Progress(NamedTuple):
    """`tokens` has `length` columns so far, and `memory` all that came before the last of them."""

    length: jax.Array
    tokens: jax.Array
    memory: list[Tree]
    saw_nan: jax.Array


@compiled(fixed=1, static_argnames=("kernels", "room"))
def _decode(
    net: Layer,
    kernels: str | None,
    room: int,
    weights: Weights,
    ids: jax.Array,
    first: jax.Array,
    steps: jax.Array,
    sampler: Sampler,
    stops: jax.Array,
) -> tuple[jax.Array, jax.Array, Static[int]]:
    """The new tokens, whether any chances were NaN, and the number of logits.

    `kernels` is here so that a change compiles anew.
    """
    net, weights, (batch, columns) = simplified(net), simplified_weights(net, weights), ids.shape
    require_stepping(net, abstract(weights), batch, columns + room)

    def read(ids: jax.Array, *earlier: Any) -> tuple[jax.Array, list[Tree]]:
        """The logits after these ids, and what the layers remember of them."""
        past = Past(first, *earlier)
        return _last_logits(stepping(net, past, is_last=True)(weights, ids)), past.new

    def has_stopped(progress: _Progress) -> jax.Array:
        return jnp.isin(progress.tokens[:, progress.length - 1], stops)

    def step(progress: _Progress) -> _Progress:
        length, tokens, memory, saw_nan = progress
        latest, column, is_over = tokens[:, length - 1], columns + length - 1, has_stopped(progress)
        logits, new = with_kernels(lambda: read(latest[:, None], column, memory))
        tokens = tokens.at[:, length].set(jnp.where(is_over, latest, sampler(logits, length)))
        saw_nan |= (has_no_choice(logits) & ~is_over).any()
        return _Progress(length + 1, tokens, updated(memory, new, column), saw_nan)

    logits, new = with_kernels(lambda: read(ids))
    tokens = jnp.zeros((batch, room), jnp.int32).at[:, 0].set(sampler(logits, 0))
    start = _Progress(jnp.int32(1), tokens, with_room(new, columns + room), has_no_choice(logits).any())
    end = jax.lax.while_loop(lambda now: (now.length < steps) & ~has_stopped(now).all(), step, start)
    return end.tokens[:, jnp.minimum(jnp.arange(room), end.length - 1)], end.saw_nan, Static(logits.shape[-1])


def _last_logits(y: Tree) -> jax.Array:
    if not (getattr(y, "ndim", 0) in (2, 3) and is_float(y)):
        raise LayerError(
            "generate needs a network that gives logits, as (batch, time, vocabulary) or "
            f"(batch, vocabulary), but this one gives {describe(y)}"
        )
    return y[:, -1] if y.ndim == 3 else y


def _prompts(ids: Any) -> Padded:
    """The prompts with a mask, in any of the forms that they may take."""
    ids = as_arrays(ids)
    if isinstance(ids, list | tuple) and ids and all(np.ndim(row) == 1 for row in ids):
        ids = Padded.stack(ids) if any(map(len, ids)) else np.zeros((len(ids), 0), int)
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


def _require_positions(net: Layer, longest: int, steps: int) -> None:
    if (table := most_steps(simplified(net))) is not None and longest + steps - 1 > table[0]:
        raise LayerError(
            f"a prompt of {longest} tokens and {steps} steps need {longest + steps - 1} positions, but there "
            f"are only {table[0]}; take fewer steps, or cut the prompt",
            table[1],
            "position_embedding",
        )


def _require_in_table(net: Layer, weights: Weights, ids: np.ndarray) -> None:
    """Compiled, an embedding can only answer an id out of range with NaN. Here it sees the values."""
    jax.eval_shape(partial(locating(net), x=ids.reshape(-1, 1)), weights)


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
