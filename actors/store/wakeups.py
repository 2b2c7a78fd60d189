"""News that something changed. It only shortens waits: every listener also polls."""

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
    SIGNAL = "signal"  # A running job has been sent one.
    STREAM = "stream"  # A job has emitted.
    INBOX = "inbox"  # Another program has put rows in `actors_inbox`.
    DRAIN = "drain"  # A worker is to stop.
    SCHEDULE = "schedule"  # A schedule was set, paused, resumed or deleted.


class Wakeup:
    """Wakes one listener. News that comes while it is busy is kept until it asks."""

    def __init__(self) -> None:
        self._has_news = self._woken = False
        self._parked = trio.lowlevel.ParkingLot()
        self._scope: trio.CancelScope | None = None

    def notify(self) -> None:
        self._has_news = True
        self.wake()

    def wake(self) -> None:
        """End the listener's wait, with no news for it."""
        self._woken = True
        if self._parked:
            self._parked.unpark()
        elif self._scope:
            self._scope.cancel()

    def take_news(self) -> bool:
        """Whether there has been any since this was last asked."""
        has_news, self._has_news, self._woken = self._has_news, False, False
        return has_news

    def interrupting(self, deadline: float = math.inf) -> trio.CancelScope:
        """A scope that is cancelled when the listener is woken."""
        self._scope = trio.CancelScope(deadline=deadline)
        if self._woken:
            self._scope.cancel()
        return self._scope

    async def wait(self, timeout: float = math.inf) -> bool:
        """Wait to be woken, and take the news."""
        if timeout == math.inf and not self._woken:  # The busiest waits, made without a scope.
            await self._parked.park()
        else:
            with self.interrupting(trio.current_time() + timeout):
                await trio.sleep_forever()
        return self.take_news()


class Wakeups:
    """The listeners of one client, by topic."""

    def __init__(self) -> None:
        # With each listener, whether it wants to hear of this client's own commits.
        self._listeners: dict[Topic, dict[Wakeup, bool]] = {topic: {} for topic in Topic}
        self.wanted = trio.Event()
        """Set by the first listener. A process that only enqueues never has to listen."""

    @contextmanager
    def listen(
        self, topic: Topic, wakeup: Wakeup | None = None, *, to_own_commits: bool = True
    ) -> Iterator[Wakeup]:
        wakeup = wakeup or Wakeup()
        self._listeners[topic][wakeup] = to_own_commits
        self.wanted.set()
        try:
            yield wakeup
        finally:
            del self._listeners[topic][wakeup]

    def has_listeners(self, topic: Topic) -> bool:
        return bool(self._listeners[topic])

    def notify(self, topics: Iterable[Topic] = Topic) -> None:
        """Pass on news from another client."""
        for topic in topics:
            for wakeup in self._listeners[topic]:
                wakeup.notify()

    def notify_of_own_commit(self, topics: Iterable[Topic], author: Wakeup | None) -> None:
        for topic in topics:
            for wakeup, wants_own in self._listeners[topic].items():
                if wants_own and wakeup is not author:
                    wakeup.notify()
