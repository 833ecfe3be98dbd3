"""Gradients at the very point given, which may be a kink or a tie, such as ReLU's at zero or a pool's.

There the true gradient jumps, and any choice between its sides is right. The backward has been found right
at points nearby, so it is held to its own values a small step away.
"""

from collections.abc import Iterator

import numpy as np

from funnet.gradcheck.engine.arrays import NUDGE, Arrays, is_input, moved, size_of
from funnet.gradcheck.engine.trial import Trial
from funnet.gradcheck.report import Finding

_SPECIAL = "special", "it is wrong at these exact inputs, such as zeros, and right at any nearby"
_TIES = "ties", "at a tie, the shares of the tied inputs do not add up to the whole gradient"
_BEYOND = "special", "at a kink, it is not between the derivatives on the two sides"
_KINK = "kink", "at a kink or tie, it takes another side than autodiff does, which is as good"


def at_kinks(trial: Trial, rng: np.random.Generator) -> Iterator[Finding]:
    """A finding for each gradient that jumps here, unless autodiff agrees or the floats are too coarse."""

    def either_side(least: int = -1) -> list[Arrays]:
        free = {at: a for at, a in trial.point.items() if at not in trial.subject.held}
        sizes = {at: np.where(np.isfinite(a) & (a != 0), abs(a), size_of(a) or 1) for at, a in free.items()}
        step = {at: size * rng.uniform(least, 1, size.shape) for at, size in sizes.items()}
        return [trial.subject.backward(moved(trial.point, step, way * NUDGE), trial.dy) for way in (1, -1)]

    names = [name for name in trial.point if name not in trial.expected or trial.wrong(name).any()]
    first = either_side() if names and trial.subject.epsilon < 1e-4 else []
    for name in names if first else ():
        found, middle = trial.found[name], (first[0][name] + first[1][name]) / 2
        gaps = np.nan_to_num(abs(found - middle), posinf=0)
        if not (odd := gaps > 1e-3 * (abs(middle) + size_of(middle) + trial.typical_dy / 1e3)).any():
            continue
        sides = [*first, *either_side(least=0), *(side for _ in range(4) for side in either_side())]
        trial.expected.setdefault(name, first[0][name])
        groups = [name], [at for at in trial.point if is_input(at) or at == name], trial.point
        # Tied inputs share one `dy`, so every side has the same total, and the backward's must be that too.
        totals = [[sum(side[at].sum() for at in group) for side in (trial.found, *sides)] for group in groups]
        if (np.ptp([side[name] for side in sides], axis=0) < 0.01 * gaps)[odd].all():
            yield trial.finding(name, *_SPECIAL)
        elif any(abs(own - rest[0]) > 100 * np.ptp(rest) + 1e-6 * gaps.sum() for own, *rest in totals):
            yield trial.finding(name, *_TIES)
        else:
            # An entry with one kink shows the same two sides in every direction. One with more soon does not.
            low, high = np.sort([side[name] for side in first], axis=0)
            odd = odd & (abs(found - middle) > 0.51 * (high - low))
            for pair in (either_side() for _ in range(48) if odd.any()):
                again = np.sort([side[name] for side in pair], axis=0)
                odd = odd & (abs(again - [low, high]) < 0.01 * (high - low)).all(0)
            yield trial.finding(name, *_BEYOND if odd.any() else _KINK)
