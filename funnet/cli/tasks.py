"""What differs between classification and regression: the loss, the scores, and the meaning of an output."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import funnet as fn
from funnet.cli.sources import Source


class Task(NamedTuple):
    """What `funnet train` minimises and measures.

    Attributes:
        metrics: The scores of the test set, by name.
        report: The command's last lines, with a field for each score.
        facts: What a saved model records of its output.
    """

    loss: fn.Layer
    metrics: dict[str, Callable[..., float]]
    report: str
    facts: dict[str, Any]


def task_for(source: Source) -> Task:
    """A regression's errors are divided by the target's deviation, so one recipe suits any units."""
    if not source.is_regression:
        facts = {"output": "logits", "classes": source.classes}
        return Task(
            fn.softmax_cross_entropy(), {"accuracy": fn.accuracy}, "Test accuracy: {accuracy:.2%}", facts
        )
    deviation = float(np.std(source.train[1], dtype=np.float64))
    loss = fn.loss(fn.wire(lambda pair: ((pair[0] - pair[1]) / deviation) ** 2 / 2))
    metrics: dict[str, Callable[..., float]] = {"rmse": fn.rmse, "r_squared": fn.r_squared}
    return Task(loss, metrics, "Test RMSE: {rmse:.6g}\nTest R²: {r_squared:.4f}", {"output": "value"})
