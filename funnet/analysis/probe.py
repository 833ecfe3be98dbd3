"""What flows through every layer in one pass, forward and back."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from funnet.analysis.places import Place, outermost_first, rewrite_places
from funnet.analysis.readings import LossReading, Probe, Reading
from funnet.analysis.recording import run_sending, send
from funnet.core.arguments import require_arrays
from funnet.core.builtin import unedited
from funnet.core.calls import Ends, Part, call, forward_with_ends
from funnet.core.errors import LayerError
from funnet.core.foreign import as_arrays
from funnet.core.gradients import as_gradient, has_floats
from funnet.core.layer import Layer, require_layer
from funnet.core.locate import MISMATCHES, locating
from funnet.core.mode import INFERENCE, Mode, require_mode
from funnet.core.objective import objective
from funnet.core.tracers import is_traced, known, unwrap_key
from funnet.core.types import Cache, Tree, Weights

# Hands values to a function of the log: at once, or when the compiled pass gets there.
Emit = Callable[[Callable[[Tree], None], Tree], None]


def probe(
    net: Layer,
    weights: Weights,
    x: Tree,
    dy: Tree = None,
    mode: Mode = INFERENCE,
    *,
    loss: Layer | None = None,
    target: Tree = None,
) -> Probe:
    """Run `net` forward on `x` and back from `dy`, and return what every layer got and gave.

    With `loss` and `target` in place of `dy`, it goes back from the batch's mean loss, as `backprop` does.

    The result is a pytree, so a jitted function may return it, or any part of it. There, scans are
    unrolled, and a part that runs under `vmap` or `cond` is out of reach.
    """
    log = Log()
    logged_pass(log, net, weights, x, dy, mode, loss, target)
    return log.result()


def logged_pass(
    log: "Log", net: Layer, weights: Weights, x: Tree, dy: Tree, mode: Mode, loss: Layer | None, target: Tree
) -> None:
    """Run one pass forward and back, with `probe`'s arguments, and tell `log` of every call."""
    require_layer(net, "the network")
    require_arrays(weights)
    require_mode(mode)
    _require_one_start(dy, loss, target)
    weights, (x, start) = as_arrays(weights), as_arrays((x, dy if loss is None else target))

    def there_and_back(layer: Layer, emit: Emit, weights: Weights, x: Tree, mode: Mode, start: Tree) -> Tree:
        y, cache = Part(layer).forward(weights, x, mode)
        if loss is not None:
            cache, start = _through_loss(net, loss, log, emit, y, cache, start, mode)
        elif start is None and has_floats(y):
            raise LayerError(
                "the backward pass needs a start: pass dy, the gradient of the output, "
                "or pass loss= and target="
            )
        else:
            start = as_gradient(start, y)
        return Part(layer).unchecked_backward(weights, cache, start)

    try:
        if is_traced((weights, x, start, mode)):
            # A scan becomes a Python loop, whose values belong to the caller's trace.
            with jax.disable_jit():
                there_and_back(_tapped(net, log, _at_once), _at_once, weights, x, mode, start)
            log.rows = jax.tree.map(jnp.copy, log.rows)  # Using a value shows whether it leaked.
        else:
            run_sending(partial(there_and_back, _tapped(net, log, send), send), weights, x, mode, start)
    except jax.errors.UnexpectedTracerError as error:
        raise LayerError(
            "under jit, probe cannot reach a part inside vmap, cond or while_loop; call it outside jit"
        ) from error
    except MISMATCHES:
        # The same pass on the network as it was given names the path.
        jax.eval_shape(partial(there_and_back, locating(net), send), weights, x, mode, start)
        raise


def _at_once(receive: Callable[[Tree], None], values: Tree) -> None:
    receive(values)


def _through_loss(
    net: Layer, loss: Layer, log: "Log", emit: Emit, y: Tree, cache: Cache, target: Tree, mode: Mode
) -> tuple[Cache, Tree]:
    """Run the loss both ways and tell `log` of it. Return the cache and the `dy` to go back with."""
    located, losses = locating(loss), []

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        each, loss_cache = located.forward(weights, x, mode)
        losses.append(each)
        return each, loss_cache

    found = objective(net, located.replace(forward=forward), y, cache, target, mode)
    ignore = loss.settings.get("ignore") if unedited(loss) else None
    ignore = None if ignore is None else int(ignore)
    values = target, losses[0], found.penalties, found.loss, found.doutput
    emit(log.finish_forward, LossReading(loss.name, ignore, *values))
    return found.cache, found.doutput


def _require_one_start(dy: Tree, loss: Layer | None, target: Tree) -> None:
    if callable(dy):
        raise TypeError("dy is the output's gradient; to go back from a loss, pass loss= and target= instead")
    if loss is not None:
        require_layer(loss, "the loss")
        if dy is not None:
            raise ValueError("the pass goes back from dy or from a loss, not both")
    if (loss is None) != (target is None):
        raise ValueError("give both loss= and target=, or neither")


class Log:
    """Pairs each backward call with its forward call. The lists are in the order that the calls ended."""

    keeps_arguments = False  # Whether `arguments` has the weights and the mode of each call.

    def __init__(self) -> None:
        self.places: list[Place] = []
        self.rows: list[Reading] = []
        self.arguments: list[tuple[Weights, Mode]] = []
        self.loss: LossReading | None = None
        self._waiting: dict[int, list[int]] = {}
        self.ended: list[tuple[str, int]] = []

    def finish_forward(self, loss: LossReading) -> None:
        self.loss = loss

    def forward(self, place: Place, values: Tree) -> None:
        x, y, arguments = values
        self.arguments.append(arguments)
        self._waiting.setdefault(place.number, []).append(len(self.rows))
        self.ended.append(("forward", len(self.rows)))
        self.places.append(place)
        self.rows.append(Reading(place.path, place.name, x, y))

    def backward(self, place: Place, values: Tree) -> None:
        """Calls come back last first, except under `vmap`; there, their values tell them apart."""
        x, y, dy, dx, grads = values
        waiting = self._waiting.get(place.number) or []
        same = (i for i in reversed(waiting) if _identical((x, y), (self.rows[i].x, self.rows[i].y)))
        if waiting:
            index = next(same, waiting[-1])
            waiting.remove(index)
            self.rows[index] = dataclasses.replace(self.rows[index], dy=dy, dx=dx, grads=grads)
            self.ended.append(("backward", index))

    def result(self) -> Probe:
        order = outermost_first(self.places)
        row = {index: at for at, index in enumerate(order)}
        ended = tuple((direction, row[index]) for direction, index in self.ended)
        return Probe(tuple(self.rows[index] for index in order), ended, self.loss)


def _tapped(net: Layer, log: Log, emit: Emit) -> Layer:
    going_back = False

    def tap(place: Place, layer: Layer) -> Layer:
        def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            y, cache = forward_with_ends(layer, weights, x, mode)
            if not going_back:  # A combinator that recomputes its part makes no new call of it.
                emit(partial(log.forward, place), (x, y, (weights, mode) if log.keeps_arguments else None))
            return y, cache

        def backward(weights: Weights, cache: Ends, dy: Tree) -> tuple[Tree, Weights]:
            nonlocal going_back
            going_back = True
            dx, grads = call(layer, "backward", weights, cache.inner, dy)
            emit(partial(log.backward, place), (cache.x, cache.y, dy, dx, grads))
            return dx, grads

        return layer.replace(forward=forward, backward=backward)

    return rewrite_places(net, tap)


def _identical(first: Tree, second: Tree) -> bool:
    leaves = [[known(unwrap_key(leaf)) for leaf in jax.tree.leaves(tree)] for tree in (first, second)]
    return all(
        a is not None and b is not None and a.tobytes() == b.tobytes() for a, b in zip(*leaves, strict=False)
    )
