"""What `client.events()` gives."""

import contextlib
from collections.abc import Iterable

import trio

from actors.client.links.link import Link
from actors.client.subscriptions import Subscription
from actors.model import validation
from actors.model.errors import StoreError, StoreLost
from actors.model.records import Event, EventKind


class Events:
    """One subscription. When its buffer is full the oldest event goes, and `missed` counts it."""

    def __init__(self, link: Link, buffer: int, kinds: Iterable[str] | None = None) -> None:
        try:
            wanted = frozenset(EventKind if kinds is None else map(EventKind, kinds))
        except (ValueError, TypeError):
            validation.refuse("kinds", kinds, f"give a list of {', '.join(EventKind)}")
        self._link = link
        self._subscription = Subscription(wanted, buffer)
        self._buffer, self._lock = self._subscription.buffer, self._subscription.lock

    @property
    def missed(self) -> int:
        return self._subscription.missed

    def receive_nowait(self) -> Event:
        """The next event, or `trio.WouldBlock`."""
        with self._lock:
            if not self._buffer:
                raise trio.WouldBlock
            return self._buffer.popleft()

    def __aiter__(self) -> "Events":
        return self

    async def __anext__(self) -> Event:
        # Yielding for every event would let a busy worker outrun the fastest reader.
        if len(self._buffer) % 256 == 0:
            await self._link.checkpoint()
        else:
            await self._link.checkpoint_if_cancelled()
        while True:
            with self._lock:
                if self._buffer:
                    return self._buffer.popleft()
            try:
                has_more = await self._link.run(lambda _: self._subscription.wait_for_more())
            except StoreLost:
                has_more = False
            if not has_more:
                raise StopAsyncIteration

    async def _open(self) -> None:
        await self._link.run(lambda hub: hub.subscribe(self._subscription))

    async def _leave(self) -> None:
        with contextlib.suppress(StoreError):  # A client that is not open has no subscribers.
            await self._link.run(lambda hub: hub.unsubscribe(self._subscription))
