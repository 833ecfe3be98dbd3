"""What training minimises: the mean over a batch of each example's loss and penalties."""

import itertools
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from funnet.core import INFERENCE, Cache, Layer, LayerError, Mode, Tree, describe
from funnet.core.channels import PenaltyNote, map_notes, notes_in, numbered
from funnet.core.layer import walk
from funnet.core.part import locating, weights_of
from funnet.core.state import Static
from funnet.ops.native import using_xla
from funnet.transforms.head import losses_in_blocks
from funnet.transforms.loss import penalty
from funnet.utils.gradients import abstract, require_dx
from funnet.utils.jaxprs import shapes_in
from funnet.utils.jit import compiled


class Objective(NamedTuple):
    """A batch's mean loss, and what a backward pass starts from.

    Attributes:
        penalties: The mean of each penalty, by name. `loss` includes them.
        cache: The network's cache, in which each penalty now finds its own gradient.
    """

    loss: jax.Array
    penalties: dict[str, jax.Array]
    doutput: Tree
    cache: Cache


def objective(net: Layer, loss: Layer, output: Tree, cache: Cache, target: Tree, mode: Mode) -> Objective:
    """Finish a forward pass of `net`, which gave `output` and `cache`."""
    losses, loss_cache = example_losses(loss, output, target, _apart(mode))
    batch = losses.shape[0]
    share = 1 / batch
    (doutput, _), _ = locating(loss).backward(
        weights_of(loss, output, target), loss_cache, jnp.full_like(losses, share)
    )
    require_dx(doutput, output, "", loss.name)
    if (in_blocks := losses_in_blocks(loss, output, target, doutput)) is not None:
        losses = in_blocks

    def counted(note: PenaltyNote) -> PenaltyNote:
        return replace(note, dvalues=jnp.where(note.real, share, 0).astype(note.values.dtype))

    penalties = {name: jnp.mean(each) for name, each in example_penalties(net, cache, batch).items()}
    cache = map_notes(numbered(cache), PenaltyNote, counted)
    return Objective(sum(penalties.values(), jnp.mean(losses)), penalties, doutput, cache)


def example_losses(loss: Layer, output: Tree, target: Tree, mode: Mode) -> tuple[jax.Array, Cache]:
    """Run `loss` forward, and refuse a result that is not one value an example."""
    located = locating(loss)
    losses, cache = located.forward(weights_of(located, output, target), (output, target), mode)
    if _broadcasts.eval_shape(loss, abstract((output, target))).value:
        raise LayerError(
            f"it broadcasts the prediction, {describe(output)}, against the target, {describe(target)}, so "
            "it compares each example with the others' targets; give both one shape, or wrap it in fn.loss",
            "",
            loss.name,
        )
    if getattr(losses, "ndim", None) != 1:
        raise LayerError(
            f"a loss must return one value an example, not {describe(losses)}; sum its other axes",
            "",
            loss.name,
        )
    if losses.shape == (0,):
        raise ValueError("the batch is empty: a mean loss needs at least one example")
    if notes_in(cache, PenaltyNote):
        raise LayerError("a loss cannot hold a penalty; move it to the end of the network", "", loss.name)
    return losses, cache


def penalties_in(net: Layer) -> list[tuple[str, str]]:
    """The path and the name of each penalty, those in an automatic twin included."""
    return [(path, layer.settings["name"]) for path, layer in walk(net) if layer.made_by is penalty]


def example_penalties(net: Layer, cache: Cache, batch: int) -> dict[str, jax.Array]:
    """Each example's penalties, by name. Those of one name are added up, over all their calls."""
    notes = notes_in(cache, PenaltyNote)
    places = penalties_in(net)
    lost = Counter(name for _, name in places) - Counter(note.name for note in notes)
    for path, name in places:
        if name in lost:
            raise LayerError(
                f"a penalty named {name!r} does not reach the loss: a combinator around it drops its cache, "
                "never calls it, or has only integer outputs",
                path,
                "penalty",
            )
    totals: dict[str, jax.Array] = {}
    for note in notes:
        if note.values.shape[-1] != batch:
            raise LayerError(
                f"it must give one value for each of the batch's {batch} examples, but its input has "
                f"{note.values.shape[-1]} rows",
                next((path for path, name in places if name == note.name), ""),
                "penalty",
            )
        values = jnp.where(note.real, note.values, 0).astype(jnp.promote_types(note.values.dtype, "float32"))
        totals[note.name] = totals.get(note.name, 0) + values.reshape(-1, batch).sum(axis=0)
    return totals


@compiled(fixed=1)
def _broadcasts(loss: Layer, pair: tuple[Tree, Tree]) -> Static[bool]:
    """Whether the loss mixes the examples only because an array has fewer axes than another.

    It is traced on a batch of a size that no other axis has. Mixing then shows as an array with that size on
    two axes, or as an error. A loss that compares examples on purpose does so whatever the ranks are.
    """
    leaves, structure = jax.tree.flatten(pair)
    given = [leaf.shape for leaf in leaves]
    batch = next((shape[:1] for shape in given if shape), None)
    size = next(size for size in itertools.count(37) if not any(size in shape for shape in given))

    def mixes(shapes: list[tuple[int, ...]]) -> bool:
        like = [
            jax.ShapeDtypeStruct((size, *shape[1:]) if shape[:1] == batch else shape, leaf.dtype)
            for shape, leaf in zip(shapes, leaves, strict=True)
        ]
        x = jax.tree.unflatten(structure, like)
        try:
            with using_xla():
                program = jax.make_jaxpr(lambda x: loss(weights_of(loss, *x), x, INFERENCE))(x)
        except Exception:  # A user's loss may raise anything.
            return True
        return any(shape.count(size) > 1 for shape in shapes_in(program.jaxpr))

    rank = max(map(len, given))
    lined_up = [shape + (1,) * (rank - len(shape)) for shape in given]
    one_by_one = [[*given[:at], shape, *given[at + 1 :]] for at, shape in enumerate(lined_up)]
    return Static(lined_up != given and mixes(given) and not all(map(mixes, [lined_up, *one_by_one])))


def _apart(mode: Mode) -> Mode:
    """A mode for the loss, whose key is none of those that splitting `mode` gives the network's parts."""
    return mode if mode.key is None else Mode(mode.training, jax.random.fold_in(mode.key, 2**31 - 1))
