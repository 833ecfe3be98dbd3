"""Ctrl-C and SIGTERM during training. They wait for a moment at which the run is whole."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self


class Terminated(KeyboardInterrupt):
    """SIGTERM came, as from a scheduler that wants its machine back."""


class Signals:
    """Inside a `with` block, a signal waits for `deliver`, unless it comes in a `released` block.

    Ctrl-C then goes to the program's handler, which usually raises `KeyboardInterrupt`. SIGTERM raises
    `Terminated`, and goes to the program's handler, if there is one, when the block has ended.

    Args:
        is_saved: Whether the run has checkpoints. If not, an error could lose it, so a program with its own
            handler for SIGTERM stays in charge, and `Terminated` is not raised.
        can_release: Whether a signal may raise at any moment. With several processes, it may not.
    """

    def __init__(self, is_saved: bool, can_release: bool) -> None:
        self._is_saved, self._can_release, self._process = is_saved, can_release, os.getpid()
        self._own_handlers: dict[int, Any] = {}
        self._waiting: list[int] = []
        self._is_released = self._is_terminated = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other thread gets signals.
            for number in signal.SIGINT, signal.SIGTERM:
                own = signal.getsignal(number)
                if callable(own) or (number == signal.SIGTERM and own == signal.SIG_DFL):
                    self._own_handlers[number] = own
                    signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, own in self._own_handlers.items():
            if signal.getsignal(number) == self._receive:  # A callback may have set another.
                signal.signal(number, own)
        has_own = callable(self._own_handlers.get(signal.SIGTERM))
        if has_own if self._is_terminated else signal.SIGTERM in self._waiting:
            signal.raise_signal(signal.SIGTERM)

    def deliver(self) -> None:
        """Act on the signals that are waiting. Once one has raised, later ones wait for good."""
        was_released, self._is_released = self._is_released, False
        while self._waiting:
            number = self._waiting.pop(0)
            own = self._own_handlers[number]
            if number == signal.SIGTERM and (self._is_saved or not callable(own)):
                self._is_terminated = True
                raise Terminated
            own(number, None)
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

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # This is a loader's worker, which was forked with our handlers.
            signal.signal(number, self._own_handlers[number])
            signal.raise_signal(number)
            return
        self._waiting.append(number)
        if self._is_released:
            self.deliver()
