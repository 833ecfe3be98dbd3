"""What flows through every layer in one pass, forward and back."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp

from funnet.core import INFERENCE, Cache, Layer, LayerError, Mode, Part, Tree, Weights
from funnet.core.layer import require_layer
from funnet.core.mode import require_mode
from funnet.core.part import Ends, call, locating
from funnet.core.places import Place, rewrite_places
from funnet.core.state import record
from funnet.inspect.readings import LossReading, Probe, Reading
from funnet.inspect.recording import run_sending, send
from funnet.transforms.objective import objective
from funnet.utils.arguments import require_arrays
from funnet.utils.errors import MISMATCHES
from funnet.utils.foreign import as_arrays
from funnet.utils.gradients import as_gradient, has_floats
from funnet.utils.jit import is_traced, known, unwrap_key
from funnet.utils.trees import join, keys_of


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

    Each call compiles the network anew. The result is a pytree, so to probe many times, call it in a jitted
    function that returns any part of it. There, scans are unrolled, and a part that runs under `vmap`, `cond`
    or `while_loop` is out of reach. Read `dead` and `first_nan` after that function has returned.
    """
    log = Log(keeps_all=False)
    logged_pass(log, net, weights, x, dy, mode, loss, target)
    return log.result()


@dataclass(eq=False)
class ProbedCall:
    """One call of one layer. `parts` are the calls that it made, in order.

    `cache` has the arrays that it keeps besides its parts' caches. Only `step_through` fills in `parent`,
    since the cycle would keep a probe's arrays alive for longer.
    """

    place: Place
    reading: Reading
    weights: Weights
    cache: dict[str, Tree]
    is_training: bool
    parent: "ProbedCall | None" = None
    parts: list["ProbedCall"] = field(default_factory=list)

    def inside(self) -> list["ProbedCall"]:
        """The calls under this one, at any depth, in the order that they began."""
        return [call for part in self.parts for call in (part, *part.inside())]


class Log:
    """One pass as a tree of calls, in which each backward call is paired with its forward call.

    Attributes:
        keeps_all: Whether the weights and the cache of each call are brought to the host too.
        ended: Each direction of each call, in the order that they ended.
    """

    def __init__(self, keeps_all: bool) -> None:
        self.keeps_all = keeps_all
        self.loss: LossReading | None = None
        self.loss_cache: dict[str, Tree] = {}
        self.ended: list[tuple[str, ProbedCall]] = []
        self._outermost: list[ProbedCall] = []  # The calls whose combinator has not ended yet.
        self._waiting: dict[int, list[ProbedCall]] = {}

    def finish_forward(self, values: Tree) -> None:
        self.loss, self.loss_cache = values

    def forward(self, place: Place, is_training: bool, values: Tree) -> None:
        x, y, weights, cache = values
        new = ProbedCall(place, Reading(place.path, place.name, x, y), weights, cache, is_training)
        while self._outermost and self._outermost[-1].place.number in place.inside:
            new.parts.insert(0, self._outermost.pop())
        self._outermost.append(new)
        self._waiting.setdefault(place.number, []).append(new)
        self.ended.append(("forward", new))

    def backward(self, place: Place, values: Tree) -> None:
        """Calls come back last first, except under `vmap`; there, their values tell them apart."""
        x, y, dy, dx, grads = values
        if waiting := self._waiting.get(place.number):
            same = (c for c in reversed(waiting) if _identical((x, y), (c.reading.x, c.reading.y)))
            found = next(same, waiting[-1])
            waiting.remove(found)
            found.reading = replace(found.reading, dy=dy, dx=dx, grads=grads)
            self.ended.append(("backward", found))

    def calls(self) -> list[ProbedCall]:
        """Every call, in the order that they began. The whole network's is first."""
        return [call for outer in self._outermost for call in (outer, *outer.inside())]

    def result(self) -> Probe:
        rows = {call: at for at, call in enumerate(self.calls())}
        ended = tuple((direction, rows[call]) for direction, call in self.ended)
        return Probe(tuple(call.reading for call in rows), ended, self.loss)


def logged_pass(
    log: Log, net: Layer, weights: Weights, x: Tree, dy: Tree, mode: Mode, loss: Layer | None, target: Tree
) -> None:
    """Run one pass forward and back, with `probe`'s arguments, and tell `log` of every call."""
    require_layer(net, "the network")
    require_arrays(weights)
    require_mode(mode)
    _require_one_start(dy, loss, target)
    weights, (x, start) = as_arrays(weights), as_arrays((x, dy if loss is None else target))
    at_once = is_traced((weights, x, start, mode))
    emit = _at_once if at_once else send

    def there_and_back(layer: Layer, weights: Weights, x: Tree, mode: Mode, start: Tree) -> Tree:
        y, cache = Part(layer).forward(weights, x, mode)
        if loss is not None:
            cache, reading, loss_cache = _through_loss(net, loss, y, cache, start, mode)
            emit(log.finish_forward, (reading, _own_arrays(loss_cache) if log.keeps_all else {}))
            start = reading.dy
        elif start is None and has_floats(y):
            raise LayerError(
                "the backward pass needs a start: pass dy, the gradient of the output, "
                "or pass loss= and target="
            )
        else:
            start = as_gradient(start, y)
        return Part(layer).unchecked_backward(weights, cache, start)

    tapped = _tapped(net, log, emit)
    try:
        if at_once:
            # A scan becomes a Python loop, whose values belong to the caller's trace.
            with jax.disable_jit():
                there_and_back(tapped, weights, x, mode, start)
            for each in log.calls():
                each.reading = jax.tree.map(jnp.copy, each.reading)  # Using a value shows whether it leaked.
        else:
            run_sending(partial(there_and_back, tapped), weights, x, mode, start)
    except jax.errors.UnexpectedTracerError as error:
        raise LayerError(
            "under jit, probe cannot reach a part inside vmap, cond or while_loop; call it outside jit"
        ) from error
    except MISMATCHES:
        # The same pass on the network as it was given names the path.
        jax.eval_shape(partial(there_and_back, locating(net)), weights, x, mode, start)
        raise


def _at_once(receive: Callable[[Tree], None], values: Tree) -> None:
    receive(values)


def _through_loss(
    net: Layer, loss: Layer, y: Tree, cache: Cache, target: Tree, mode: Mode
) -> tuple[Cache, LossReading, Cache]:
    """Run the loss both ways. Return the network's cache, and the loss's reading and cache."""
    located, results = locating(loss), []

    def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
        results.append(located.forward(weights, x, mode))
        return results[-1]

    found = objective(net, located.replace(forward=forward), y, cache, target, mode)
    ignore = loss.settings.get("ignore") if loss.made_by else None
    ignore = None if ignore is None else int(ignore)
    losses, loss_cache = results[0]
    values = target, losses, found.penalties, found.loss, found.doutput
    return found.cache, LossReading(loss.name, ignore, *values), loss_cache


def _require_one_start(dy: Tree, loss: Layer | None, target: Tree) -> None:
    if callable(dy):
        raise TypeError("dy is the output's gradient; to go back from a loss, pass loss= and target= instead")
    if loss is not None:
        require_layer(loss, "the loss")
        if dy is not None:
            raise ValueError("the pass goes back from dy or from a loss, not both")
    if (loss is None) != (target is None):
        raise ValueError("give both loss= and target=, or neither")


@record
class _Tapped(Ends):
    """The cache of a tapped layer, which its combinator's own arrays can be told from."""


def _own_arrays(cache: Cache) -> dict[str, Tree]:
    """The arrays of a cache by path, without its parts' caches. Wrappers add nothing to a path."""
    wrappers = [jax.tree_util.GetAttrKey(name) for name in ("inner", "rest", "value")]
    found = {}
    for keys, leaf in jax.tree.leaves_with_path(cache, is_leaf=lambda node: isinstance(node, _Tapped)):
        if hasattr(leaf, "dtype"):
            short = join(*keys_of(tuple(key for key in keys if key not in wrappers)))
            found[join(*keys_of(keys)) if short in found else short] = leaf
    return found


def _tapped(net: Layer, log: Log, emit: Callable[..., None]) -> Layer:
    """`emit` hands values to a function of the log: at once, or when the compiled pass gets there."""
    going_back = False

    def tap(place: Place, layer: Layer) -> Layer:
        def forward(weights: Weights, x: Tree, mode: Mode) -> tuple[Tree, Cache]:
            y, cache = call(layer, "forward", weights, x, mode)
            if not going_back:  # A combinator that recomputes its part makes no new call of it.
                more = (weights, _own_arrays(cache)) if log.keeps_all else (None, {})
                emit(partial(log.forward, place, mode.training), (x, y, *more))
            return y, _Tapped(cache, x, y)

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
