"""The update inside the backward pass, and what an optimiser's traced program shows that it depends on.

In a chain, a weight's update depends on its own gradient alone, so XLA makes it as soon as that exists.
A `repeat` is a loop, which would first stack the gradients of all its blocks. So here its loop carries the
weights and the optimiser's state instead, and writes each block's new values over the old ones.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from funnet.combinators.stacks import repeat, stack
from funnet.core import Backward, Cache, Layer, Tree, Weights
from funnet.core.channels import Message, message, of_kind, opened, sent
from funnet.core.state import without_state
from funnet.layers.convolution import conv1d, conv2d
from funnet.ops.backend import barrier, put_block
from funnet.ops.native import using_kernels
from funnet.trainer.shards import with_each_call
from funnet.utils.gradients import abstract, zero_gradient
from funnet.utils.jaxprs import follow, operations_in, programs_in
from funnet.utils.origins import cast, noting_blocks
from funnet.utils.trees import by_path, is_under, join

Owned = dict[str, list[jax.Array]]
"""By path, a weight and then its arrays in the optimiser's state."""


Update = Callable[[Weights, Tree, Weights, jax.Array], tuple[Weights, Tree]]
"""`(grads, state, weights, loss) -> (new weights, new state)`."""

_ELEMENTWISE = """
    abs add add_any and clamp convert_element_type copy div eq erf exp expm1 ge gt integer_pow is_finite le
    log log1p logistic lt max min mul ne neg not or pow rsqrt select_n sign sqrt square stop_gradient sub tanh
"""


class EarlyUpdates:
    """One step's updates of the weights in stacks. `weights` and `state` are those from before the step."""

    def __init__(self, update: Update, weights: Weights, state: Tree) -> None:
        self._update, self._weights, self._state = update, weights, state
        self._local = local_weights(update, *abstract((weights, state)))

    def inside(self, net: Layer) -> Layer:
        """`net`, in which each `repeat` updates its weights as it goes back, and sends their new values."""
        is_past_weights = False

        def change(path: str, layer: Layer) -> Layer:
            nonlocal is_past_weights
            # Nothing needs the `dx` of a layer with no weights before it, so nothing may wait for that.
            needs_dx = is_past_weights
            is_past_weights = needs_dx or any(is_under(at, path) for at in by_path(self._weights))
            if layer.made_by is repeat:
                return stack(
                    layer[""],
                    layer.settings["times"],
                    layer.settings["side"],
                    partial(self._back_through, path),
                )
            return _grads_after_dx(layer) if needs_dx else layer

        return with_each_call(net, change)

    def merged(self, weights: Weights, state: Tree, messages: Sequence[Message]) -> tuple[Weights, Tree]:
        """The results of the update after the pass, with those made during it in their places."""
        done = {path: arrays for each in of_kind("update", messages) for path, arrays in each.value.items()}
        return self._with(done, weights, state)

    def _back_through(
        self, path: str, backward: Backward, times: int, weights: Weights, caches: Cache, dy: Tree
    ) -> tuple[Tree, Weights]:
        stacks = self._stacks(path, weights)
        paths = [join(path, at) for at in by_path(weights)]
        others = _with_leaves(weights, paths, dict.fromkeys(stacks))

        def step(carried: Tree, each: Tree) -> tuple[Tree, Weights]:
            (dy, stacks, unwritten), (number, own, cache) = carried, each
            stacks = _with_block(stacks, unwritten, jnp.minimum(number + 1, times - 1))
            block, given = _block(stacks, number), iter(jax.tree.leaves(own))
            leaves = [
                cast(block[at][0][0], weight.dtype) if at in block else next(given)
                for at, weight in zip(paths, jax.tree.leaves(weights), strict=True)
            ]
            with noting_blocks((own, cache), (others, caches), number):
                whole = jax.tree.unflatten(jax.tree.structure(weights), leaves)
                dx, grads = backward(whole, cache, dy)
            by_own_path = {join(path, at): grad for at, grad in by_path(opened(grads)[0]).items()}
            return (dx, stacks, self._updated(block, by_own_path)), grads

        # A block's new values are written at the start of the next turn, so that every read of a stack
        # follows the write. Otherwise XLA would copy the whole stack. The first turn's write changes nothing.
        first, each = (dy, stacks, _block(stacks, times - 1)), (jnp.arange(times), others, caches)
        (dx, stacks, unwritten), grads = lax.scan(step, first, each, reverse=True)
        stacks = _with_block(stacks, unwritten, 0)
        # Nothing uses the gradients of the updated weights, so XLA never stacks them.
        grads, messages = opened(grads)
        return dx, sent(grads, [*messages, message("update", "", stacks)])

    def _stacks(self, path: str, own: Weights) -> Owned:
        """Those of a stack's weights that can be updated a block at a time. The others wait for the rest."""
        paths = [join(path, at) for at in by_path(without_state(own)) if join(path, at) in self._local]
        stacks, whole = self._owned(paths, self._weights, self._state), (self._weights, self._state)
        sliced = jax.eval_shape(lambda: self._with(_block(stacks, 0), *whole))
        return stacks if is_same_on_slices(self._update, abstract(whole), sliced) else {}

    def _updated(self, block: Owned, grads: dict[str, jax.Array]) -> Owned:
        """One block's update. The optimiser may go by paths, so it gets the whole tree."""
        weights, state = self._with(block, self._weights, self._state)
        own = {path: grads[path][None].astype(weight.dtype) for path, (weight, *_) in block.items()}
        all_grads = _with_leaves(zero_gradient(weights), list(by_path(weights)), own)
        return self._owned(list(block), *self._update(all_grads, state, weights, jnp.zeros(())))

    def _owned(self, paths: Sequence[str], weights: Weights, state: Tree) -> Owned:
        by_own_path, leaves = by_path(weights), jax.tree.leaves(state)
        return {path: [by_own_path[path], *(leaves[at] for at in self._local[path])] for path in paths}

    def _with(self, owned: Owned, weights: Weights, state: Tree) -> tuple[Weights, Tree]:
        of_weights = {path: arrays[0] for path, arrays in owned.items()}
        of_state = {
            at: leaf for path in owned for at, leaf in zip(self._local[path], owned[path][1:], strict=True)
        }
        numbers = range(len(jax.tree.leaves(state)))
        return _with_leaves(weights, list(by_path(weights)), of_weights), _with_leaves(
            state, numbers, of_state
        )


def _grads_after_dx(layer: Layer) -> Layer:
    """`layer`, whose gradients wait for its `dx`. That is its weights' last use, so updates need no copy."""
    if layer.products is None or layer.made_by in (conv1d, conv2d):
        return layer  # An edit would keep a convolution from being fused.

    def backward(weights: Weights, cache: Cache, dy: Tree) -> tuple[Tree, Weights]:
        dx, grads = layer.backward(weights, cache, dy)
        with using_kernels(grads, dx):
            return dx, jax.tree.map(lambda grad: barrier(grad, dx), grads)

    return layer.replace(backward=backward)


def _block(stacks: Owned, number: int | jax.Array) -> Owned:
    """One block of each array. It keeps its first axis, since an optimiser may go by a weight's rank."""
    return jax.tree.map(lambda whole: lax.dynamic_slice_in_dim(whole, number, 1), stacks)


def _with_block(stacks: Owned, block: Owned, number: int | jax.Array) -> Owned:
    with using_kernels():
        return jax.tree.map(lambda whole, own: put_block(whole, own, jnp.int32(number)), stacks, block)


def _with_leaves(tree: Tree, names: Sequence[object], new: Mapping[Any, Any]) -> Tree:
    """`tree`, whose leaves have these names, with the `new` ones in their places."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        structure, [new.get(name, leaf) for name, leaf in zip(names, leaves, strict=True)]
    )


class Origin(NamedTuple):
    """The weights that a value comes from, by way of their values or their gradients.

    It `is_local` if each of its elements comes from their elements at the same place, and otherwise only
    from numbers that are the same everywhere and known before the step.
    """

    weights: frozenset[str] = frozenset()
    is_local: bool = True


def local_weights(update: Update, weights: Weights, state: Tree) -> dict[str, list[int]]:
    """The weights that can be updated a slice at a time, each with the numbers of its leaves in the state.

    Raises:
        ValueError: If the optimiser does not treat each weight alone.
    """
    program = jax.make_jaxpr(update)(weights, state, weights, 0.0).jaxpr
    shapes = {path: weight.shape for path, weight in by_path(weights).items()}
    state_shapes = [np.shape(leaf) for leaf in jax.tree.leaves(state)]
    own = [Origin(frozenset([path])) for path in shapes]
    of_state, before = [Origin()] * len(state_shapes), None
    while of_state != before:  # What goes into the state in one step comes out of it in the next.
        results = _follow(program, [*own, *of_state, *own, Origin(is_local=False)])
        new = zip(of_state, results[len(own) :], state_shapes, strict=True)
        before, of_state = (
            of_state,
            [_mixed([old, now], bool(now.weights) or not shape) for old, now, shape in new],
        )

    for origin in *(_mixed(pair) for pair in zip(own, results, strict=False)), *of_state:
        if len(origin.weights) > 1:
            first, second, *_ = sorted(origin.weights)
            raise ValueError(
                f"update_in_backward needs an optimizer that treats each weight alone, but this one combines "
                f"{first} with {second}, as clipping by the global norm does. It needs all the gradients at "
                "once, so leave update_in_backward off"
            )
    found = {}
    for (path, shape), origin in zip(shapes.items(), results, strict=False):
        leaves = [at for at, each in enumerate(of_state) if path in each.weights]
        if origin.is_local and all(of_state[at].is_local and state_shapes[at] == shape for at in leaves):
            found[path] = leaves
    return found


def is_same_on_slices(update: Update, whole: tuple[Weights, Tree], sliced: tuple[Weights, Tree]) -> bool:
    """Whether it does the same to slices of the weights and state. It does not if it goes by their sizes."""

    def traced(weights: Weights, state: Tree) -> Any:
        program = jax.make_jaxpr(update)(weights, state, weights, 0.0)
        steps = list(operations_in(program.jaxpr))
        numbers = [
            np.asarray(each.val).tobytes() for step in steps for each in step.invars if hasattr(each, "val")
        ]
        return [step.primitive.name for step in steps], numbers, list(map(str, program.consts))

    return bool(traced(*whole) == traced(*sliced))


def _follow(program: Any, given: Sequence[Origin]) -> list[Origin]:
    """The origins of a program's results, from those of its arguments."""
    return follow(program, given, _results, lambda constant: Origin(is_local=not constant.aval.shape))


def _results(step: Any, operands: list[Origin]) -> list[Origin]:
    name, bodies = step.primitive.name, list(programs_in(step.params.values()))
    if name == "cond":
        branches = [_follow(body, operands[1:]) for body in bodies]
        return [_mixed([operands[0], *results]) for results in zip(*branches, strict=True)]
    if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
        return _follow(bodies[0], operands)
    is_uniform = not _mixed(operands).weights
    keeps_it_so = name == "broadcast_in_dim" or not any(result.aval.shape for result in step.outvars)
    return [_mixed(operands, name in _ELEMENTWISE.split() or (is_uniform and keeps_it_so))] * len(
        step.outvars
    )


def _mixed(origins: Sequence[Origin], is_local: bool = True) -> Origin:
    weights = frozenset[str]().union(*(origin.weights for origin in origins))
    return Origin(weights, is_local and all(origin.is_local for origin in origins))
