"""What a checkpoint records of each argument of `train`, by which to know it again in another process.

Each record has a digest, which any change alters, but so may other software or another machine. So each also
has a rough description, which survives those.

A record may have these entries:

- `facts`: plain values by name, such as a batch size or the settings of each layer
- `digest`, with `sketches` or `numbers`: the fingerprint of its arrays, or of the program that it traces to
- `examples`: for the data, a checksum of each of its first examples
"""

import enum
import hashlib
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from funnet.core import Layer, Mode, Tree, Weights, no_weights
from funnet.core.layer import walk
from funnet.core.mode import training
from funnet.core.part import output_like, weights_of
from funnet.io.processes import Processes
from funnet.io.run import Run
from funnet.io.transfers import bytes_of, whole_on_host
from funnet.trainer.data import Batch, count
from funnet.trainer.optimizers import first_state, trial_update
from funnet.trainer.passes import Recipe, augmented_like, one_pass
from funnet.transforms.lora import without_bases
from funnet.transforms.objective import example_losses
from funnet.utils.gradients import abstract, is_float
from funnet.utils.jaxprs import follow
from funnet.utils.trees import by_path

_SAMPLE = np.arange(2**14)  # A sketch looks at no more of an array's floats than this.
_PHASES = np.exp(1j * _SAMPLE**2)  # They serve as random directions, and depend on no generator.
# The share of an array's norm by which two machines may differ, in float32 and in a narrower dtype.
_ROUNDING, _NARROW_ROUNDING = 1e-4, 4e-3
_FEW = 64  # The values of a constant array count among a program's numbers if it has no more than this.

Sketch = list[float]
"""A checksum of what cannot be rounded, the error that rounding may cause, and two weighted sums."""


def of_arrays(arrays: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The checksum of all these arrays, and a sketch of those of each name.

    If an array is scattered, every process must call this.
    """
    checksum, sketches = 0, dict[str, Sketch]()
    for name, array in arrays:
        values = whole_on_host(array)
        checksum = zlib.crc32(bytes_of(values).data, checksum)
        sketches[name] = _sketch(values, sketches.get(name, [0, 0, 0, 0]))
    return {"digest": checksum, "sketches": sketches}


def _sketch(values: np.ndarray, earlier: Sketch) -> Sketch:
    exact = zlib.crc32(repr(values.shape).encode(), int(earlier[0]))
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return [zlib.crc32(bytes_of(values).data, exact), *earlier[1:]]
    sample = values.flat[_SAMPLE[: values.size] * 2654435761 % values.size]  # A prime stride repeats none.
    # The logarithmic scale keeps a column of large values from hiding a change in the others.
    sample = np.arcsinh(np.nan_to_num(sample.astype(float), nan=-7.5, posinf=1e9, neginf=-1e9))
    error = np.linalg.norm(sample) * (_ROUNDING if values.itemsize >= 4 else _NARROW_ROUNDING)
    sums = complex(*earlier[2:]) * _PHASES[1] + sample @ _PHASES[: len(sample)]  # The turn makes order count.
    return [exact, math.hypot(earlier[1], error), float(sums.real), float(sums.imag)]


def are_alike(first: Sketch, second: Sketch) -> bool:
    """Whether two sketches are of arrays that are equal but for rounding."""
    return first[0] == second[0] and math.dist(first[2:], second[2:]) <= first[1]


def of_examples(batch: Tree) -> list[int]:
    """A checksum of each example in a batch."""
    rows = zip(*jax.tree.leaves(batch), strict=True)
    return [zlib.crc32(b"".join(part.tobytes() for part in example)) for example in rows]


def of_program(function: Callable[..., Any], *shapes: Any) -> dict[str, Any]:
    """The digest of what `function` computes from arrays of these shapes, and the sizes of its constants.

    The function is traced, and not run. So its closures and globals count, and its wording does not.
    """
    numbers = Counter[float]()
    digest = _digest_of(jax.make_jaxpr(function)(*shapes), numbers)
    # Adam's rate may equal its 1 − b2, so each use counts. How often 0, 1 or ½ is used depends on JAX.
    counts = [[number, count if 2 * number % 1 else 1] for number, count in sorted(numbers.items())]
    return {"digest": digest, "numbers": counts}


def _digest_of(program: Any, numbers: Counter[float]) -> str:
    """Each value's digest is made from its operation's and its operands'.

    So neither the order of the operations matters, nor one that leads to no result, such as a print.
    """
    constants, program = getattr(program, "consts", ()), getattr(program, "jaxpr", program)
    digests = {value: _hashed(at) for at, value in enumerate([*program.constvars, *program.invars])}
    for value, constant in zip(program.constvars, constants, strict=False):
        digests[value] = _constant(constant, numbers)

    def given(operand: Any) -> str:
        return _constant(operand.val, numbers) if hasattr(operand, "val") else digests[operand]

    def results(equation: Any, operands: list[str]) -> list[str]:
        options = {name: _plain(value, numbers) for name, value in equation.params.items() if name != "name"}
        operation = _hashed(equation.primitive.name, sorted(options.items()), *operands)
        return [_hashed(operation, at) for at in range(len(equation.outvars))]

    return _hashed(*follow(program, [], results, given))


def _plain(option: Any, numbers: Counter[float]) -> Any:
    """An operation's option in a form that is the same in every process, as a function's address is not."""
    if hasattr(option, "eqns"):
        return _digest_of(option, numbers)
    if isinstance(option, tuple | list):
        return [_plain(each, numbers) for each in option]
    return option if isinstance(option, int | float | str | np.generic | np.dtype | enum.Enum) else None


def _constant(constant: Any, numbers: Counter[float]) -> str:
    values = whole_on_host(constant)
    if values.size <= _FEW and values.dtype != jax.dtypes.float0:
        sizes = np.abs(values.astype(complex)).ravel()
        numbers.update(float(f"{size:.6g}") for size in sizes if np.isfinite(size))
    return _hashed(values.shape, values.dtype, zlib.crc32(values.tobytes()))


def _hashed(*values: object) -> str:
    return hashlib.blake2b(repr(values).encode(), digest_size=12).hexdigest()


Record = dict[str, Any]


def of_functions(recipe: Recipe, like: Run, batch: Batch) -> dict[str, Record]:
    """The parts for `augment`, the network, the loss and the optimiser, each traced without the others."""
    net, loss, optimizer = recipe.net, recipe.loss, recipe.optimizer
    weights, state, key = abstract((like.weights, like.optimizer_state, jax.random.key(0)))
    trained, statistics = without_bases(net, weights), {}
    augment = of_program(recipe.augmented, batch, training(key)) if recipe.augment else {}
    batch = augmented_like(recipe, batch)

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
        "augment": augment | {"facts": {"augment": recipe.augment and "a function"}},
        "net": of_program(network, weights, batch, key) | {"facts": _settings(net, "network")},
        "loss": of_program(losses, output, batch[1], key) | {"facts": _settings(loss, "loss")},
        "optimizer": of_program(update, trained, state, statistics),
    }


def _echo_forward(weights: Weights, pair: Batch, mode: Mode) -> tuple[jax.Array, Tree]:
    output, target = pair
    losses = jnp.zeros(count(output if target is None else target))
    return losses, jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, output)


# This stands in for the loss. It hands the network's output back as the gradient.
_ECHO = Layer(no_weights, _echo_forward, lambda weights, output, _: ((output, None), ()))


def _settings(net: Layer, what: str) -> dict[str, Any]:
    """The kinds of the layers, and those of their settings that are plain values."""
    facts: dict[str, Any] = {what: repr(net)}
    for path, layer in walk(net):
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


def of_weights(net: Layer, weights: Weights, x: Tree) -> Record:
    """The part for the starting weights, with the digest of the `init` that may have made them."""
    arrays = {f"starting weight {path}".strip(): leaf for path, leaf in by_path(weights).items()}
    if not arrays or any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in arrays.values()):
        return {}
    init = None
    with suppress(Exception):  # A network whose weights come from a file needs no `init` that works.
        init = of_program(net.init, abstract(jax.random.key(0)), x)["digest"]
    return of_arrays(arrays.items()) | {"init": init}


def of_resumed(run: Run) -> Record:
    """The part for the run that was given as `resume`, which the user may have edited."""
    arrays = by_path({"weights": run.weights, "optimizer_state": run.optimizer_state}) if run.steps else {}
    named = ((f"resumed run's {path}", leaf) for path, leaf in arrays.items())
    return of_arrays(named) | {"facts": {"starting step": run.steps}}


def of_average(average: Callable[[Tree, Weights], Weights], net: Layer, like: Run) -> Record:
    """The part for a function that averages the weights, if it can be traced."""
    with suppress(jax.errors.JAXTypeError):
        return of_program(average, *abstract((like.optimizer_state, without_bases(net, like.weights))))
    return {}


def of_data(batches: Iterable[Batch], what: str, readers: Processes) -> Record:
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
