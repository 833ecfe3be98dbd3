"""What a checkpoint records of one argument of `train`: its *part* of the experiment.

A part may have these entries:

- `facts`: plain values by name, such as a batch size or the settings of each layer
- `digest`, with `sketches` or `numbers`: the fingerprint of its arrays, or of the program that it traces to
- `examples`: for the data, a checksum of each of its first examples
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.adapters.base import without_bases
from funnet.core import Layer, Mode, Tree, Weights
from funnet.core.builtin import every_layer
from funnet.core.calls import output_like
from funnet.core.gradients import abstract, is_float
from funnet.core.mode import training
from funnet.core.objective import example_losses, weights_of
from funnet.core.paths import by_path
from funnet.guards.guarded import no_weights
from funnet.learning.data import Batch, count
from funnet.learning.processes import Processes
from funnet.learning.run import Run
from funnet.learning.training.fingerprints import of_arrays, of_program
from funnet.learning.training.optimizers import first_state, trial_update
from funnet.learning.training.passes import Recipe, one_pass

Part = dict[str, Any]


def of_functions(recipe: Recipe, like: Run, batch: Batch) -> dict[str, Part]:
    """The parts for the network, the loss and the optimiser, each traced without the other two."""
    net, loss, optimizer = recipe.net, recipe.loss, recipe.optimizer
    weights, state, key = abstract((like.weights, like.optimizer_state, jax.random.key(0)))
    trained, statistics = without_bases(net, weights), {}

    def network(weights: Weights, batch: Batch, key: jax.Array) -> Tree:
        alone = Recipe(net, _ECHO, optimizer, statistics=recipe.statistics)
        found, _ = one_pass(alone, weights, batch, training(key))
        if recipe.statistics:
            squares = without_bases(net, found.means.statistics["squares"])
            statistics.update(abstract(found.means.statistics | {"squares": squares, "taps": found.taps}))
        return found.means.grads, found.means.penalties, found.next_values, found.taps, net(weights, batch[0])

    def losses(output: Tree, target: Tree, key: jax.Array) -> Tree:
        values, cache = example_losses(loss, output, target, training(key))
        return values, loss.backward(weights_of(loss, output, target), cache, values)[0][0]

    def update(weights: Weights, state: Tree, statistics: dict[str, Tree]) -> Tree:
        first = None
        with suppress(jax.errors.JAXTypeError):  # Only an optimiser's `update` has to be traceable.
            first = first_state(optimizer, weights, recipe.statistics)
        return first, trial_update(optimizer, weights, state, **statistics)

    output = output_like(net, weights, batch[0], training(jax.random.key(0)))
    return {
        "net": of_program(network, weights, batch, key) | {"facts": _settings(net, "network")},
        "loss": of_program(losses, output, batch[1], key) | {"facts": _settings(loss, "loss")},
        "optimizer": of_program(update, trained, state, statistics),
    }


def _echo_forward(weights: Weights, pair: Batch, mode: Mode) -> tuple[jax.Array, Tree]:
    output, target = pair
    return jnp.zeros(count(target)), jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, output)


# This stands in for the loss. It hands the network's output back as the gradient.
_ECHO = Layer(no_weights, _echo_forward, lambda weights, output, _: ((output, None), ()))


def _settings(net: Layer, what: str) -> dict[str, Any]:
    """The kinds of the layers, and those of their settings that are plain values."""
    facts: dict[str, Any] = {what: repr(net)}
    for path, layer in every_layer(net):
        for name, value in layer.settings.items():
            with suppress(TypeError):
                facts[f"{name} in {f'layer {path}' if path else f'the {what}'} ({layer.name})"] = _json(value)
    return facts


def _json(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value
    if isinstance(value, tuple | list):
        return [_json(each) for each in value]
    if not (value is None or isinstance(value, str | int | float)):
        raise TypeError("it is not a plain value")
    return value


def of_weights(net: Layer, weights: Weights, x: Tree) -> Part:
    """The part for the starting weights, with the digest of the `init` that may have made them."""
    arrays = {f"starting weight {path}".strip(): leaf for path, leaf in by_path(weights).items()}
    if not arrays or any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in arrays.values()):
        return {}
    init = None
    with suppress(Exception):  # A network whose weights come from a file needs no `init` that works.
        init = of_program(net.init, abstract(jax.random.key(0)), x)["digest"]
    return of_arrays(arrays.items()) | {"init": init}


def of_resumed(run: Run) -> Part:
    """The part for the run that was given as `resume`, which the user may have edited."""
    arrays = by_path({"weights": run.weights, "optimizer_state": run.optimizer_state}) if run.steps else {}
    named = ((f"resumed run's {path}", leaf) for path, leaf in arrays.items())
    return of_arrays(named) | {"facts": {"starting step": run.steps}}


def of_average(average: Callable[[Tree, Weights], Weights], net: Layer, like: Run) -> Part:
    """The part for a function that averages the weights, if it can be traced."""
    with suppress(jax.errors.JAXTypeError):
        return of_program(average, *abstract((like.optimizer_state, without_bases(net, like.weights))))
    return {}


def of_data(batches: Iterable[Batch], what: str, readers: Processes) -> Part:
    """The part for these batches. If there are several `readers`, each gives its own share."""
    part = of_arrays(
        (f"{what}'s {name} {path}".strip(), leaf)
        for batch in batches
        for name, tree in zip(("x", "target"), batch, strict=True)
        for path, leaf in by_path(tree).items()
    )
    if not readers.are_several:
        return part
    shares = readers.gather(np.array(list(part["sketches"].values()), float)).tolist()
    sketches = {
        f"{name} in process {number} of {len(shares)}": sketch
        for number, share in enumerate(shares)
        for name, sketch in zip(part["sketches"], share, strict=True)
    }
    return {"sketches": sketches}
