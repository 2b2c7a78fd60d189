"""Wakeups that something changed. They only shorten waits: every listener also polls."""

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


class Wakeup:
    """Remembers a ring until it is heard. For one listener."""

    def __init__(self) -> None:
        self._rung = self._woken = False
        self._parked = trio.lowlevel.ParkingLot()
        self._listener: trio.CancelScope | None = None

    def ring(self) -> None:
        self._rung = True
        self.nudge()

    def nudge(self) -> None:
        """Wake the listener, with no news for it."""
        self._woken = True
        if self._parked:
            self._parked.unpark()
        elif self._listener:
            self._listener.cancel()

    def heard(self) -> bool:
        """Whether it rang since this was last asked."""
        rung, self._rung, self._woken = self._rung, False, False
        return rung

    def interrupting(self, deadline: float = math.inf) -> trio.CancelScope:
        """A scope that is cancelled when the listener is woken."""
        self._listener = trio.CancelScope(deadline=deadline)
        if self._woken:
            self._listener.cancel()
        return self._listener

    async def wait(self, timeout: float) -> bool:
        if timeout == math.inf and not self._woken:  # The busiest waits, made without a scope.
            await self._parked.park()
        else:
            with self.interrupting(trio.current_time() + timeout):
                await trio.sleep_forever()
        return self.heard()


class Wakeups:
    def __init__(self) -> None:
        self._bells: dict[Topic, set[Wakeup]] = {topic: set() for topic in Topic}
        self.wanted = trio.Event()
        """Set by the first listener. A process that only enqueues never has to listen."""

    @contextmanager
    def listen(self, topic: Topic) -> Iterator[Wakeup]:
        bell = Wakeup()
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
