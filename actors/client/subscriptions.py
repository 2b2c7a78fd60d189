"""The hub's end of `client.events()`."""

import threading
from collections import deque
from collections.abc import Sequence

import trio

from actors.model.records import Event, EventKind


class Subscription:
    """Its methods are for the hub's thread. Its reader may be in another, and takes `lock`."""

    def __init__(self, kinds: frozenset[EventKind], size: int) -> None:
        self.buffer: deque[Event] = deque(maxlen=size)
        self.lock = threading.Lock()
        self.missed = 0
        self._kinds = kinds
        self._is_closed = False
        self._readers = trio.lowlevel.ParkingLot()

    def deliver(self, events: Sequence[Event]) -> None:
        events = [event for event in events if event.kind in self._kinds]
        with self.lock:
            before = len(self.buffer)
            self.buffer.extend(events)
            self.missed += before + len(events) - len(self.buffer)
        self._readers.unpark_all()

    def close(self) -> None:
        self._is_closed = True
        self._readers.unpark_all()

    async def wait_for_more(self) -> bool:
        """False once it is closed and empty."""
        while not (self.buffer or self._is_closed):
            await self._readers.park()
        return bool(self.buffer)
