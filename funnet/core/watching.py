"""How `diagram` sees the operations between a wire's layers. They are no parts, so `rewrite` misses them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from funnet.core.layer import Layer

Watcher = Callable[[str, Layer], Layer]
"""From an operation's given name, or `""`, and its layer to a layer that computes the same."""

_WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching_operations(watcher: Watcher | None) -> Iterator[None]:
    """Inside this block, a wire hands each of its operations to `watcher`, if there is one."""
    token = _WATCHER.set(watcher)
    try:
        yield
    finally:
        _WATCHER.reset(token)


def watched(name: str, operation: Layer) -> Layer:
    """The layer that a wire runs for `operation`. Unless a diagram is being drawn, that is itself."""
    watcher = _WATCHER.get()
    return operation if watcher is None else watcher(name, operation)
