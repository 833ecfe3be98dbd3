"""One pass forward and one pass back, through a network and its loss, and the messages that come out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Cache, Layer, LayerError, Mode, Part, Tree, Weights, describe
from funnet.core.channels import CallNote, Message, after_messages, map_notes, notes_in, of_kind, opened
from funnet.core.layer import require_layer, unwrapping, walk
from funnet.core.mode import require_mode, stacked
from funnet.core.part import PartCache, locating, output_like, weights_of
from funnet.core.state import Kept, find_next_values
from funnet.ops.native import with_kernels
from funnet.transforms.native import is_native
from funnet.transforms.objective import example_losses, objective
from funnet.transforms.per_example.gradients import ExampleGradients
from funnet.transforms.per_example.measures import Factors
from funnet.transforms.per_example.network import batch_of, showing_products
from funnet.transforms.per_example.separable import require_separable
from funnet.transforms.rules import tapped_paths
from funnet.utils.arguments import positive_number
from funnet.utils.errors import MISMATCHES
from funnet.utils.foreign import as_arrays
from funnet.utils.gradients import ShapeTree, abstract
from funnet.utils.jit import jit_quickly
from funnet.utils.origins import noting
from funnet.utils.trees import differences, nested_as, shapes_by_path
from funnet.validation.pairing import require_suitable_output


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Backprop:
    """The results of one forward and backward pass. Under `jit`, a field that is not used is not computed.

    Attributes:
        loss: The mean loss of the batch, including any penalties.
        grads: The gradient of that loss with respect to the weights.
        cache: The network's cache. Give it to `update_state`.
        output: The network's output.
        dx: The gradient of that loss with respect to the input.
        taps: What each `tap` returned, by its layer's path. Each array has a new first axis, with an entry
            for each call of the layer.
        penalties: The mean of each `penalty` over the batch, by name.
    """

    loss: jax.Array
    grads: Weights
    cache: Cache
    output: Tree
    dx: Tree
    taps: dict[str, Tree] = field(default_factory=dict)
    penalties: dict[str, jax.Array] = field(default_factory=dict)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Statistics(Backprop):
    """The fields of a `Backprop`, and statistics of the gradients of the individual examples.

    Attributes:
        norms: The norm of each example's gradient, taken over all the weights that are trained.
        squares: The mean of the examples' squared gradients, entry by entry. It is nested like the weights.
        factors: The two matrices that the K-FAC optimiser needs for each kernel, by the kernel's path.
    """

    norms: jax.Array
    squares: Weights
    factors: dict[str, Factors]


def backprop(
    net: Layer, loss: Layer, *, per_example: bool = False, clip_examples: float | None = None
) -> Callable[[Weights, Tree, Tree, Mode], Backprop]:
    """Return a function that computes the loss and the gradients of one batch, for a loop of your own.

    The function takes `(weights, x, target, mode)`, and returns a `Backprop` with the fields `loss`, `grads`
    and others. It is pure, so you can use it under `jit` and `vmap`.

    Args:
        per_example: If true, each example runs on its own, with its own key from `mode.split`. Every field of
            the result then has the examples on its first axis, and each gradient is that of one example's
            loss.
        clip_examples: A limit on the norm of each example's gradient. A larger gradient is scaled down to
            this norm, and `grads` is the mean of the results. It cannot be combined with `per_example`.
    """
    if clip_examples is not None:
        if per_example:
            raise ValueError(
                "clip_examples gives the mean of the gradients, so it cannot go with per_example"
            )
        length = positive_number(clip_examples, "clip_examples")
        return _for_users(net, loss, by_example(net, loss, length, is_measured=False))
    run = as_one_program(net, pass_through(net, loss))

    def run_each(weights: Weights, x: Tree, target: Tree, mode: Mode) -> tuple[Backprop, None]:
        # Bad input is refused as in a batch.
        example_losses(loss, locating(net)(weights, x, mode), target, mode)
        modes = stacked(mode, len(jax.tree.leaves(x)[0]))
        x, target = jax.tree.map(lambda leaf: leaf[:, None], (x, target))
        found, _ = jax.vmap(run, in_axes=(None, 0, 0, 0))(weights, x, target, modes)
        output, dx = jax.tree.map(lambda leaf: leaf[:, 0], (found.output, found.dx))
        return replace(found, output=output, dx=dx), None

    return _for_users(net, loss, run_each if per_example else run)


def statistics(net: Layer, loss: Layer) -> Callable[[Weights, Tree, Tree, Mode], Statistics]:
    """Like `backprop`, but also measure each example's gradient, in the same forward and backward pass.

    The result is a pure function of `(weights, x, target, mode)` that returns a `Statistics`. Call it under
    `jit` and return only the fields that you need, so that the others are not computed.

    Examples:
        >>> import jax.numpy as jnp
        >>> import funnet as fn
        >>> run = statistics(fn.dense(1, bias=False), fn.sum_of_squares())
        >>> x = jnp.array([[3.0, 4.0], [0.0, 2.0]])
        >>> run({"kernel": jnp.zeros((2, 1))}, x, jnp.ones((2, 1)), fn.INFERENCE).norms
        Array([5., 2.], dtype=float32)
    """
    return _for_users(net, loss, by_example(net, loss, None, is_measured=True))


def by_example(net: Layer, loss: Layer, most_length: float | None, is_measured: bool) -> Callable[..., Any]:
    """A pass that gives a `Backprop` or `Statistics`, and the examples' gradients. It may clip those."""
    located = locating(net)
    one_pass = pass_through(net, loss, showing_products(net))

    def run(weights: Weights, x: Tree, target: Tree, mode: Mode) -> tuple[Backprop, ExampleGradients]:
        output = output_like(located, weights, x, mode)  # This names the path of any mismatch.
        require_separable(net, weights, x, mode)
        found, messages = one_pass(weights, x, target, mode)
        require_separable(loss, weights_of(loss, output, target), (output, target), mode)
        each = ExampleGradients(found.grads, messages, batch_of(output))
        if most_length is not None:
            found = replace(found, grads=each.clipped_mean(most_length))
        if is_measured:
            found = Statistics(
                **vars(found), norms=each.norms, squares=each.squares(), factors=each.factors()
            )
        return found, each

    return run


def pass_through(
    net: Layer, loss: Layer, rewritten: Layer | None = None
) -> Callable[[Weights, Tree, Tree, Mode], tuple[Backprop, list[Message]]]:
    """Backpropagation itself. `rewritten` runs in place of `net`, and may send more messages than it."""
    part = Part(locating(net if rewritten is None else rewritten), conform=False)
    require_layer(loss, "the loss")

    def run(weights: Weights, x: Tree, target: Tree, mode: Mode) -> tuple[Backprop, list[Message]]:
        output, cache = part.forward(weights, x, mode)
        end = objective(net, loss, output, cache, target, mode)
        dx, grads, messages = heard_backward(net, part, weights, end.cache, end.doutput)
        if faults := differences(shapes_by_path(grads), shapes_by_path(weights)):
            raise LayerError(f"backward must return gradients shaped like the weights, but {faults}")
        own_cache, taps = with_rule_state(weights, cache.inner, messages), taps_in(net, messages)
        found = Backprop(end.loss, nested_as(weights, grads), own_cache, output, dx, taps, end.penalties)
        return found, messages

    return run


def as_one_program(net: Layer, one_pass: Callable[..., Any]) -> Callable[..., Any]:
    """`one_pass`, in which the loss sees what the logits are made of, and has `net`'s kernels."""

    def run(weights: Weights, x: Tree, *others: Any) -> Any:
        with noting():
            if is_native(net):
                return with_kernels(lambda: one_pass(weights, x, *others), weights, x)
            return one_pass(weights, x, *others)

    return run


def _for_users(net: Layer, loss: Layer, one_pass: Callable[..., Any]) -> Callable[..., Any]:
    """`one_pass`, which checks its arguments and returns only its first result."""

    def run(weights: Weights, x: Tree, target: Tree, mode: Mode) -> Any:
        require_mode(mode)
        weights, (x, target) = as_arrays(weights), as_arrays((x, target))
        require_suitable_output(net, loss, weights, x, target, mode)
        return one_pass(weights, x, target, mode)[0]

    return run


def heard_backward(
    net: Layer, part: Part, weights: Weights, cache: PartCache, dy: Tree
) -> tuple[Tree, Weights, list[Message]]:
    """`dx`, the gradients and the messages of `part`, which runs in place of `net`."""
    if not notes_in(cache, CallNote):
        dx, grads = part.backward(weights, cache, dy)
        return dx, *opened(grads)
    heard = map_notes(cache, CallNote, lambda note: replace(note, is_heard=True))
    located = locating(part.layer, errors=(*MISMATCHES, NotImplementedError))  # JAX's, for the sum of a seal.
    try:
        dx, grads = replace(part, layer=located).backward(weights, heard, dy)
    except LayerError as error:
        jax.eval_shape(lambda: part.backward(weights, cache, dy))  # It may fail without messages too.
        if (error.path, error.name) in tapped_paths(net).items():
            raise LayerError(f"its tap failed: {error.reason}", error.path, error.name) from error
        raise LayerError(
            "a tap's result or a rule's state cannot be brought out of it. A combinator must hand on its "
            f"parts' gradients as they are. The backward pass failed with this: {error.reason}",
            error.path,
            error.name,
        ) from error
    if any(layer.parts and layer.routing is None for _, layer in walk(net, unwrapping("rule", "tap"))):
        _require_whole_seals(net, part, weights, heard, dy)
    return dx, *opened(grads)


def _require_whole_seals(net: Layer, part: Part, *arguments: Tree) -> None:
    """Refuse a combinator that puts zeros in place of messages. XLA computes only the seals."""
    like = abstract(arguments)

    def are_whole() -> dict[str, jax.Array]:
        _, grads = part.backward(*jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), like))
        messages = [each for each in opened(grads)[1] if each.kind in ("tap", "state")]
        return {each.path: jax.random.key_data(each.seal).any() for each in messages}

    try:
        found = jit_quickly(are_whole).lower().compile()()
    except (TypeError, jax.errors.UnexpectedTracerError):  # A layer closes over traced values.
        return
    for path, is_whole in found.items():
        if not np.asarray(is_whole):
            raise LayerError(
                "a combinator around it puts zeros in place of its gradients, and so of its tap's result or "
                "its rule's state",
                path,
                tapped_paths(net).get(path, "a rule's state"),
            )


def with_rule_state(weights: Weights, cache: Cache, messages: Sequence[Message]) -> Cache:
    """`cache`, in which `update_state` finds the next state of the rules too."""
    if not of_kind("state", messages):
        return cache
    return Kept(after_messages(find_next_values(weights, cache), messages), cache)


def taps_in(net: Layer, messages: Sequence[Message]) -> dict[str, Tree]:
    """The taps' results by path, with one first axis for all the calls."""
    names, calls = tapped_paths(net), dict[str, list[Tree]]()
    for each in of_kind("tap", messages):
        calls.setdefault(each.path, []).append(_on_one_axis(each))
    if len(calls) < len(names):
        path = next(path for path in names if path not in calls)
        raise LayerError(
            "its tap gave no result: its backward does not run, or a combinator drops its gradients",
            path,
            names[path],
        )
    return {path: joined_calls(results, path, names.get(path, "tap")) for path, results in calls.items()}


def joined_calls(results: Sequence[Tree], path: str, name: str) -> Tree:
    """Results that each have calls on their first axis, as one."""
    single = [
        jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), each) for each in results
    ]
    if other := [each for each in single if ShapeTree.of(each) != ShapeTree.of(single[0])]:
        raise LayerError(
            f"its tap's results cannot be stacked, since one call gives {describe(single[0])} and another "
            f"{describe(other[0])}; sum or average over the axes that differ",
            path,
            name,
        )
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *results)


def _on_one_axis(message: Message) -> Tree:
    seal = message.seal
    return jax.tree.map(lambda leaf: leaf.reshape(seal.size, *leaf.shape[seal.ndim :]), message.value)
