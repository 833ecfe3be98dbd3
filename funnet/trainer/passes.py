"""A batch's pass forward and back, as training runs it: in microbatches, in a dtype, on a mesh."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import NamedSharding

from funnet.core import Layer, Mode, Tree, Weights, describe
from funnet.core.channels import Message
from funnet.core.mode import training
from funnet.core.state import Kept, is_state, next_state, state_of, update_state
from funnet.trainer.backprop import as_one_program, by_example, joined_calls, pass_through
from funnet.trainer.data import Batch, count, take
from funnet.trainer.shards import Shards, gathering_in_turn, ways
from funnet.transforms.lora import with_bases
from funnet.transforms.native import native
from funnet.utils.gradients import abstract, wide
from funnet.utils.jit import compiled
from funnet.validation.guarded import cast_floats


class Recipe(NamedTuple):
    """What a step is compiled from. The same recipe on the same shapes compiles once."""

    net: Layer
    loss: Layer
    optimizer: optax.GradientTransformation
    microbatch_size: int | None = None
    compute_dtype: Any = None
    sharding: NamedSharding | None = None
    """How a batch is spread over devices."""
    kernels: str | None = None
    """The instruction set of the native kernels, or `None` to stay on XLA."""
    clip_examples: float | None = None
    statistics: bool = False
    update_in_backward: bool = False
    shards: Shards | None = None
    """How the weights are divided among devices."""
    average: float | Callable[[Tree, Weights], Weights] | None = None
    """How each step moves the average that the run keeps, if it keeps one."""
    programs: tuple[str, ...] = ()
    """What a checkpoint records of the functions. Code that was compiled for others is not used."""
    augment: Callable[[jax.Array, Batch], Batch] | None = None

    def augmented(self, batch: Batch, mode: Mode) -> Batch:
        """The batch that the step with this mode trains on. Its key is none that the network gets."""
        if self.augment is None:
            return batch
        assert mode.key is not None
        new = self.augment(jax.random.fold_in(mode.key, 2**31 - 2), batch)
        sizes = {getattr(leaf, "shape", ())[:1] for leaf in jax.tree.leaves(new)}
        if not (isinstance(new, tuple | list) and len(new) == 2 and len(sizes) == 1 and sizes != {()}):
            raise TypeError(
                "augment must return the pair (x, target), whose arrays all have the batch as their first "
                f"axis, but turns {describe(batch)} into {describe(new)}"
            )
        return new[0], new[1]

    def on_its_kernels(self) -> Layer:
        """The network as a step runs it."""
        return self.net if self.kernels is None else native(self.net)

    def divided(self, tree: Tree) -> Tree:
        """`tree`, in compiled code, with whatever is shaped like a weight divided as that weight is."""
        return tree if self.shards is None else self.shards.held(tree)


class Means(NamedTuple):
    """What a pass finds that is a mean over its examples.

    Attributes:
        statistics: For the optimiser, by name.
        positions: For each weight with factors, the number of an example's real positions.
    """

    loss: jax.Array
    penalties: dict[str, jax.Array]
    grads: Weights
    statistics: dict[str, Tree]
    positions: dict[str, jax.Array]

    def with_input_factors(self, change: Callable[[jax.Array, jax.Array], jax.Array]) -> "Means":
        """With `change(factor, positions)` for each factor of inputs, which is a mean over positions."""
        if not self.positions:
            return self
        factors = {
            path: each._replace(inputs=change(each.inputs, self.positions[path].astype(each.inputs.dtype)))
            for path, each in self.statistics["factors"].items()
        }
        return self._replace(statistics=self.statistics | {"factors": factors})


class Pass(NamedTuple):
    """A batch's means, the next values of the network's weights, and the taps if the optimiser gets them."""

    means: Means
    next_values: Tree
    taps: dict[str, Tree]


def mode_of(key: jax.Array, number: jax.Array | int) -> Mode:
    """The mode of the step, or of the microbatch, with this number."""
    return training(jax.random.fold_in(key, number))


def augmented_like(recipe: Recipe, batch: Batch) -> Batch:
    """The shapes of what the steps train on, for a batch like this."""
    return abstract(jax.eval_shape(recipe.augmented, batch, mode_of(jax.random.key(0), 0)))


def augmented_on_host(recipe: Recipe, batch: Batch, mode: Mode) -> Batch:
    """What a step trains on, for checks and errors that need the values."""
    return batch if recipe.augment is None else jax.device_get(_augmented(recipe, batch, mode))


_augmented = compiled(fixed=1)(Recipe.augmented)


def accumulated(recipe: Recipe, weights: Weights, batch: Batch, mode: Mode) -> Pass:
    """A pass over each microbatch in turn, weighted by its size. State moves on after each."""
    total, size = count(batch), recipe.microbatch_size
    if size is None or total <= size:
        return one_pass(recipe, weights, batch, mode)[0]

    def add(sofar: tuple[Means, Tree], numbered: tuple[Any, Batch]) -> tuple[tuple[Means, Tree], Tree]:
        assert mode.key is not None
        (sums, next_values), (number, piece) = sofar, numbered
        latest, share = update_state(weights, Kept(next_values, ())), count(piece) / total
        found, _ = one_pass(recipe, latest, piece, mode_of(mode.key, number))
        means = found.means.with_input_factors(jnp.multiply)
        sums = jax.tree.map(lambda a, b: a + share * b.astype(a.dtype), sums, means)
        return (sums, found.next_values), found.taps

    whole = total // size
    like, _ = jax.eval_shape(partial(one_pass, recipe), weights, take(batch, slice(size)), mode)
    zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, wide(a.dtype)), like.means)
    next_values = jax.tree.map(
        lambda w, new: None if new is None else w, weights, like.next_values, is_leaf=is_state
    )
    pieces = jax.tree.map(lambda leaf: leaf[: whole * size].reshape(whole, size, *leaf.shape[1:]), batch)
    sofar, taps = lax.scan(add, (zeros, next_values), (jnp.arange(whole), pieces))
    taps = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), taps)
    if total % size:
        sofar, last = add(sofar, (whole, take(batch, slice(whole * size, None))))
        taps = {path: joined_calls([taps[path], last[path]], path, "tap") for path in taps}
    means, next_values = jax.tree.map(lambda leaf, old: leaf.astype(old.dtype), sofar, like[:2])
    means = means.with_input_factors(lambda total, positions: total / jnp.where(positions, positions, 1))
    return Pass(means, next_values, taps)


def one_pass(
    recipe: Recipe, weights: Weights, batch: Batch, mode: Mode, change: Callable[[Layer], Layer] | None = None
) -> tuple[Pass, list[Message]]:
    """Forward and back in the recipe's dtype, with the results in those of the weights.

    `change` may rewrite the network into one that sends messages of its own.
    """
    if recipe.sharding is not None:
        # Every device computes the whole of an uneven batch. XLA can divide one, but aborts on some scatters.
        mesh, spec = recipe.sharding.mesh, recipe.sharding.spec
        spec = jax.P() if count(batch) % ways(mesh, spec[0]) else spec
        batch = lax.with_sharding_constraint(batch, recipe.sharding.update(spec=spec))
    (x, target), net = batch, recipe.on_its_kernels()
    messages: list[Message] = []
    if recipe.clip_examples is not None or recipe.statistics:
        narrow, x = cast_floats((weights, x), recipe.compute_dtype)
        run = by_example(net, recipe.loss, recipe.clip_examples, recipe.statistics)
        found, each = run(narrow, x, target, mode)
    else:
        rewritten = net if recipe.shards is None else gathering_in_turn(net, recipe.shards)
        rewritten = rewritten if change is None else change(rewritten)

        def in_its_dtype(weights: Weights, x: Tree) -> Any:
            narrow, x = cast_floats((weights, x), recipe.compute_dtype)
            found, messages = pass_through(net, recipe.loss, rewritten)(narrow, x, target, mode)
            return narrow, replace(found, grads=_in_the_dtypes_of(weights, found.grads)), messages

        run = as_one_program(net, in_its_dtype) if recipe.sharding is None else in_its_dtype
        narrow, found, messages = run(weights, x)
    statistics = {"factors": found.factors, "squares": found.squares} if recipe.statistics else {}
    positions = each.positions() if recipe.statistics else {}
    # A base stays as it is, so no loop need carry it.
    next_values = with_bases(net, next_state(narrow, found.cache), state_of(weights))

    def widened(weight: Any, rounded: Any, new: Any) -> Any:
        # A frozen weight's next value is itself, rounded. It must keep all of its digits.
        return new if new is None or is_state(new) else jnp.where(new == rounded, weight, new)

    if recipe.compute_dtype is not None:
        next_values = jax.tree.map(widened, weights, narrow, next_values, is_leaf=is_state)
    means = Means(found.loss, found.penalties, _in_the_dtypes_of(weights, found.grads), statistics, positions)
    return Pass(means, next_values, found.taps if recipe.statistics else {}), messages


def _in_the_dtypes_of(weights: Weights, grads: Weights) -> Weights:
    return jax.tree.map(lambda weight, grad: cast_floats(grad, weight.dtype), weights, grads)
