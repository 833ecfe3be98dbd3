"""What code can get wrong only outside `jit`, where it may remember things from one call to the next."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from funnet.gradcheck.engine.arrays import Arrays, copied, differing, is_output, spoken
from funnet.gradcheck.engine.subject import Subject
from funnet.gradcheck.report import Finding

_DRAWS = "its output changes from call to call; np.random.rand can be repeated, but a Generator cannot"
_ACCUMULATES = "each backward adds to the gradient of the one before; zero it at the start of backward"
_DIFFERS = "two identical calls give different gradients; keep all that backward needs in the cache"
_OUTSIDE = "the backward reads something outside its cache, which changes if another call comes between"
_SPOILS = "a second backward on the same cache gives other gradients, as when the first writes into it"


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


def interference(
    subject: Subject, dy: Arrays, others: Iterable[Subject], is_shared: bool
) -> Iterator[Finding]:
    """What a call does to its arguments and its cache, and what `others`, of the same code, do to it.

    Unless the code `is_shared` by several calls, no harm is done, and the findings are notes.
    """
    assert subject.pullback
    point, own_dy, rng = copied(subject.point), copied(dy), np.random.default_rng(0)
    alone = copied(returned := subject.pullback(point)[1](own_dy))
    for name in ["dy"] * bool(differing(dy, own_dy, 0)) + [*map(spoken, differing(subject.point, point, 0))]:
        yield Finding(name, "writes", "it writes into this argument, which its caller may still need")
    subject.backward(subject.point, subject.random_dy(rng))
    if is_shared and (reused := [name for name in differing(alone, returned, 0) if name.startswith("grads")]):
        yield Finding(reused[0], "reused", "the next backward overwrites it, in another use; return a copy")
    with suppress(Exception):  # A cache may be good for one backward only.
        (pull := subject.pullback(copied(subject.point))[1])(copied(dy))
        if differing(alone, pull(copied(dy)), _noise(subject)):
            yield Finding("cache", "cache" if is_shared and not subject.is_layer else "writes", _SPOILS)
    for other in others:
        pull = subject.pullback(copied(subject.point))[1]
        with suppress(Exception):  # It may refuse a made-up input.
            point = {at: rng.permutation(a.ravel()).reshape(a.shape) for at, a in other.point.items()}
            other.backward(other.varied(point, 0.5, rng), other.random_dy(rng))
        with suppress(Exception):  # It ran alone, so the other call has taken away something that it needs.
            if not differing(alone, pull(copied(dy)), _noise(subject)):
                continue
        yield Finding("cache", "cache" if is_shared else "outside", _OUTSIDE)
        return


def _noise(subject: Subject) -> float:
    return min(1e3 * subject.epsilon + 1e-9, 1e-2)  # Sums on several threads may round differently each time.
