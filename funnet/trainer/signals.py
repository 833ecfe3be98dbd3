"""Signals during training, such as Ctrl-C and SIGTERM. They wait for a moment at which the run is whole."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any, Self

# The signals whose handlers often raise errors. PyTorch's loader raises from SIGCHLD when a worker has died.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGCHLD", "SIGALRM", "SIGUSR1", "SIGUSR2"


class Terminated(KeyboardInterrupt):
    """SIGTERM came, as from a scheduler that wants its machine back."""


class Signals:
    """Inside a `with` block, a signal waits for `deliver`, unless it comes in a `released` block.

    It then goes to the program's handler, which for Ctrl-C usually raises `KeyboardInterrupt`. SIGTERM raises
    `Terminated` instead, and goes to the program's handler, if there is one, when the block has ended.

    Args:
        is_saved: Whether the run has checkpoints. If not, an error could lose it, so a program with its own
            handler for SIGTERM stays in charge, and `Terminated` is not raised.
        can_release: Whether a signal may raise at any moment. With several processes, it may not.

    Attributes:
        is_terminated: Whether SIGTERM has come, and is to end training.
    """

    def __init__(self, is_saved: bool, can_release: bool) -> None:
        self._is_saved, self._can_release, self._process = is_saved, can_release, os.getpid()
        self._own_handlers: dict[int, Any] = {}
        self._actions: dict[int, Any] = {}
        self._waiting: list[tuple[int, FrameType | None]] = []
        self._is_released = self.is_terminated = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other thread gets signals.
            for number in (getattr(signal, name) for name in _NAMES if hasattr(signal, name)):
                own = signal.getsignal(number)
                if callable(own) or (number == signal.SIGTERM and own == signal.SIG_DFL):
                    self._own_handlers[number], self._actions[number] = own, _action_of(number)
                    signal.signal(number, self._receive)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number in self._own_handlers:
            if signal.getsignal(number) == self._receive:  # A callback may have set another.
                self._restore(number)
        for number, frame in self._waiting:
            # An error that is on its way out holds the run, so a later one must not take its place.
            with suppress(Exception, KeyboardInterrupt) if kind else nullcontext():
                self._own_handlers[number](number, frame)
        if self.is_terminated and (kind is None or (self._is_saved and _is_handled(signal.SIGTERM))):
            signal.raise_signal(signal.SIGTERM)

    def deliver(self) -> None:
        """Act on the signals that are waiting. If one raises, the others go on waiting."""
        was_released, self._is_released = self._is_released, False
        if self.is_terminated:
            raise Terminated
        while self._waiting:
            number, frame = self._waiting.pop(0)
            self._own_handlers[number](number, frame)
        self._is_released = was_released

    @contextmanager
    def released(self) -> Iterator[None]:
        """A block that a signal may end at any moment, such as a wait for the loader."""
        try:
            if self._can_release:
                self._is_released = True
                self.deliver()
            yield
        finally:
            self._is_released = False

    def _restore(self, number: int) -> None:
        signal.signal(number, self._own_handlers[number])
        if sys.platform != "win32":
            ctypes.CDLL(None).sigaction(number, self._actions[number], None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        own = self._own_handlers[number]
        if os.getpid() != self._process:  # This is a loader's worker, which was forked with our handlers.
            self._restore(number)
            signal.raise_signal(number)
            return
        if number == signal.SIGTERM and (self._is_saved or not callable(own)):
            self.is_terminated = True
        else:
            self._waiting.append((number, frame))
        if self._is_released:
            self.deliver()


def _action_of(number: int) -> Any:
    """The system's record of a signal's handler. Python knows nothing of one that C has set, as JAX does."""
    action = ctypes.create_string_buffer(512)  # This has room for any system's `struct sigaction`.
    if sys.platform != "win32":
        ctypes.CDLL(None).sigaction(number, None, action)
    return action


def _is_handled(number: int) -> bool:
    """Whether the program has a handler, in Python or in C. The record starts with its address."""
    return callable(signal.getsignal(number)) or bool(ctypes.c_void_p.from_buffer(_action_of(number)))
