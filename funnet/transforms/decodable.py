"""Whether a network can take a sequence one step at a time.

A layer that states `independent="steps"` or has a `decode` is taken at its word. The rest is traced, and
read.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from funnet.core import Cursor, Layer, LayerError, Tree, Weights
from funnet.core.context import is_context
from funnet.core.decoding import CANNOT, decode_pass
from funnet.core.layer import own_independence
from funnet.ops.native import using_xla
from funnet.transforms.per_example.network import with_batch
from funnet.utils.gradients import is_float
from funnet.validation.independence import (
    IN_ORDER,
    LAST_STEP,
    Crossing,
    Reader,
    axes_along,
    layer_scope,
    prime_apart_from,
)


def require_decodable(net: Layer, weights: Weights, context: Tree, prompts: int, longest: int) -> None:
    """Refuse a layer that might give other results on one step of these prompts than on a whole sequence."""
    layers: dict[tuple[str, str, bool], int] = {}

    def traced(batch: int, length: int) -> Any:
        _, own = with_batch((jax.ShapeDtypeStruct((prompts,), jnp.int32), context), batch)
        return _traced(net, weights, own, batch, length, layers)

    shorts = traced(prompts, 1), traced(1, 2)
    batch = prime_apart_from(shorts[0].jaxpr, 0)
    length = prime_apart_from(shorts[0].jaxpr, max(longest, batch + 1))
    try:
        long = traced(batch, length)
    except LayerError as error:
        reason = f"{error.reason} (traced on {batch} prompts of {length} steps)"
        raise LayerError(reason, error.path, error.name) from error.__cause__
    steps, *others = (Reader("steps", 1, length).read(program) for program in (long, *shorts))
    faults = steps.crossings + Reader("examples", 0, batch).read(long).crossings
    known = list(layers)
    uses = [{use for use in each.uses if not known[use[0]][2]} for each in (steps, *others)]
    for use in sorted(set.union(*uses) - set.intersection(*uses)):
        faults.append(Crossing("it uses the number of the steps or of the examples", use[0]))
    for reason, number in faults:
        path, name, _ = known[number]
        advice = (
            'a layer that looks along time needs a decode, and one that does not can say independent="steps"'
        )
        raise LayerError(f"{CANNOT}: {reason}; {advice}", path, name)


def _traced(
    net: Layer,
    weights: Weights,
    context: Tree,
    batch: int,
    length: int,
    layers: dict[tuple[str, str, bool], int],
) -> Any:
    """The program of a prompt's pass. `layers` numbers each path, name and whether it is declared."""
    is_telling = length > 2  # Other axes may be as long as a short one.

    def is_a_bias(leaf: Any) -> bool:
        """Attention's bias has the steps on its last two axes. A `decode` must make it, and take it."""
        return leaf.ndim == 4 and axes_along(leaf, length) in ([2], [3], [2, 3])

    def named(tree: Tree, name: str) -> Tree:
        return jax.tree.map(lambda a: a if is_context(a) or is_a_bias(a) else checkpoint_name(a, name), tree)

    def is_in_order(x: Tree, least_rank: int, takes_a_bias: bool) -> bool:
        """Whether the prompts and the steps are only on the first two axes, and some array has the steps."""
        leaves = [leaf for leaf in jax.tree.leaves(x) if not (takes_a_bias and is_a_bias(leaf))]
        timed = [leaf for leaf in leaves if axes_along(leaf, length)]
        return (
            bool(timed)
            and all(leaf.shape[:2] == (batch, length) and axes_along(leaf, length) == [1] for leaf in timed)
            and all(leaf.ndim >= least_rank or not is_float(leaf) for leaf in timed)
            and all(axes_along(leaf, batch) in ([], [0]) for leaf in leaves)
        )

    def examiner(path: str, layer: Layer, run: Callable[[Tree], Tree], x: Tree) -> tuple[Tree, Tree]:
        decodes = layer.decode is not None and layer.independent != "steps"
        is_declared = decodes or own_independence(layer) == "steps"
        is_trusted = (
            is_declared and is_telling and is_in_order(x, 2 if decodes else 3, decodes or bool(layer.parts))
        )
        with layer_scope(layers.setdefault((path, layer.name, is_declared), len(layers)), is_trusted):
            y, state = run(named(x, IN_ORDER) if is_trusted else x)
            if is_trusted and decodes and not (layer.parts or layer.wrapping):
                y = named(y, LAST_STEP)  # If it has no axis for the steps.
        if is_telling and decodes and not is_trusted and jax.tree.leaves(state):
            raise LayerError(
                "the first axes of its input are not the prompts and the steps, or a bias lacks an axis"
            )
        return y, state

    def logits(weights: Weights, context: Tree, ids: jax.Array, positions: jax.Array) -> Tree:
        ids, positions = checkpoint_name((ids, positions), IN_ORDER)
        context = checkpoint_name(context, "context")  # So its sizes are among those of the operations.
        y, _ = decode_pass(net, weights, ids, None, Cursor(positions, _examiner=examiner), context)
        return checkpoint_name(y, IN_ORDER)

    like = jax.ShapeDtypeStruct((batch, length), jnp.int32)
    with using_xla():
        return jax.make_jaxpr(logits)(weights, context, like, like)
