"""What code can get wrong only outside `jit`, where it may remember things from one call to the next."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from funnet.gradcheck.engine.arrays import Arrays, copied, differing, is_output, spoken
from funnet.gradcheck.engine.subject import Subject
from funnet.gradcheck.report import Finding

_DRAWS = "its output changes from call to call; np.random.rand can be repeated, but a Generator cannot"
_ACCUMULATES = "each backward adds to the gradient of the one before; zero it at the start of backward"
_DIFFERS = "two identical calls give different gradients; keep all that backward needs in the cache"
_OUTSIDE = "the backward reads something outside its cache, which changes if another call comes between"
_SPOILS = "a second backward on one cache fails or gives other gradients, as when the first spoils it"


def unrepeatable(subject: Subject, dy: Arrays) -> Iterator[Finding]:
    """Results that differ between identical calls. No oracle can judge those."""
    first, second, third = (subject.backward(subject.point, dy) for _ in range(3))
    if any(is_output(name) for run in (second, third) for name in differing(first, run, _noise(subject))):
        yield Finding("y", "unchecked", _DRAWS)
        return
    for name in differing(first, second, _noise(subject)):
        if not differing({name: third[name] - second[name]}, {name: second[name] - first[name]}, 1e-3):
            yield Finding(name, "accumulates", _ACCUMULATES)
        else:
            yield Finding(name, "unrepeatable" if subject.exact else "unchecked", _DIFFERS)


def interference(subject: Subject, dy: Arrays, others: list[Subject], is_shared: bool) -> Iterator[Finding]:
    """What a call does to its arguments and cache, and `others` do to it. That harms only shared code."""
    assert subject.pullback
    point, own_dy, rng = copied(subject.point), copied(dy), np.random.default_rng(0)
    is_autograd = is_shared and not subject.is_layer  # It shares `dy`, and may go back twice.
    alone = copied(returned := subject.pullback(point)[1](own_dy))
    for name in ["dy"] * bool(differing(dy, own_dy, 0)) + [*map(spoken, differing(subject.point, point, 0))]:
        kind = "reused" if is_autograd and name == "dy" else "writes"
        yield Finding(name, kind, "it writes into this argument, which its caller may still need")
    subject.backward(subject.point, subject.random_dy(rng))
    if is_shared and (reused := [name for name in differing(alone, returned, 0) if name.startswith("grads")]):
        yield Finding(reused[0], "reused", "the next backward overwrites it, in another use; return a copy")
    for other in None, *others:
        pull = subject.pullback(copied(subject.point))[1]
        with suppress(Exception):  # It may refuse a made-up input.
            if other is None:
                pull(copied(dy))
            else:
                point = {at: rng.permutation(a.ravel()).reshape(a.shape) for at, a in other.point.items()}
                other.backward(other.varied(point, 0.5, rng), other.random_dy(rng))
        with suppress(Exception):  # It ran alone, so the second call has taken away something that it needs.
            if not differing(alone, pull(copied(dy)), _noise(subject)):
                continue
        note, cause = ("outside", _OUTSIDE) if other else ("writes", _SPOILS)
        yield Finding("cache", "cache" if is_autograd or (other and is_shared) else note, cause)


def _noise(subject: Subject) -> float:
    return min(1e3 * subject.epsilon + 1e-9, 1e-2)  # Sums on several threads may round differently each time.
