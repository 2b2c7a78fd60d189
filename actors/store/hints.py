"""Hints that something changed. They only shorten waits: every listener also polls."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum

import trio


class Topic(StrEnum):
    READY = "ready"  # A job may be claimable.
    TIMER = "timer"  # A job has a new start or expiry time, or dependencies to check.
    CANCEL = "cancel"  # A running job is to stop.
    ENDED = "ended"


class Bell:
    """Remembers a ring until it is heard. For one listener."""

    def __init__(self) -> None:
        self._woken = trio.Event()
        self._rung = False

    def ring(self) -> None:
        self._rung = True
        self._woken.set()

    def nudge(self) -> None:
        """Wake the listener, with no news for it."""
        self._woken.set()

    def heard(self) -> bool:
        """Whether it rang since this was last asked."""
        rung, self._rung = self._rung, False
        if self._woken.is_set():
            self._woken = trio.Event()
        return rung

    async def wait(self, timeout: float) -> bool:
        if timeout == math.inf:
            await self._woken.wait()
        else:
            with trio.move_on_after(max(timeout, 0.0)):
                await self._woken.wait()
        return self.heard()


class Hints:
    def __init__(self) -> None:
        self._bells: dict[Topic, set[Bell]] = {topic: set() for topic in Topic}
        self.wanted = trio.Event()
        """Set by the first listener. A process that only enqueues never has to listen."""

    @contextmanager
    def listen(self, topic: Topic) -> Iterator[Bell]:
        bell = Bell()
        self._bells[topic].add(bell)
        self.wanted.set()
        try:
            yield bell
        finally:
            self._bells[topic].discard(bell)

    def ring(self, topics: Iterable[Topic] = Topic) -> None:
        for topic in topics:
            for bell in self._bells[topic]:
                bell.ring()
