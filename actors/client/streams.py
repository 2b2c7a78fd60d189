"""Reading jobs' streams. One loop reads the store for every reader of a client.

Readers at the same place in a stream share one page. A reader that is busy with its items is in no
round, so nothing is buffered for it. While no item comes, all of them cost one query a second.
"""

import copy
import functools
import math
from collections import deque
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from actors.client.links.link import Link
from actors.client.results import not_found
from actors.client.waiting import Wait, lending_slot
from actors.model.errors import StoreAway, StoreError, StreamTruncated
from actors.model.streams import StreamItem
from actors.store.store import CLOSED, Store
from actors.store.streams.read import Page, Position, read_pages
from actors.store.wakeups import Topic, Wakeup
from actors.tasks.codec import Codec

if TYPE_CHECKING:
    from actors.client.links.hub import Hub

T = TypeVar("T")

# Behind a pooler no wakeup comes. So the loop looks soon after an item, and then ever less often.
_SHORTEST_POLL, _LONGEST_POLL = 0.05, 1.0
_LEAST_PAUSE, _PAUSE_PER_IDLE_PLACE = 0.001, 50e-6


def read_item(row: Sequence[Any], codec: Codec, kind: Any = Any) -> StreamItem[Any]:
    number, step, resets_from, text = row
    value = None if text is None else codec.read_result(text, kind, f"item {number} of the stream")
    return StreamItem(number, value, step or None, resets_from)


class Stream(Generic[T]):
    """What `Job.stream()` gives. It holds nothing open between items, so leave it at any time."""

    def __init__(self, link: Link, codec: Codec, position: Position, kind: Any) -> None:
        self._link = link
        self._codec = codec
        self._job_id, self._after, self._created_by = position
        self._kind = kind
        self._rows: deque[Sequence[Any]] = deque()
        self._has_last_page = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StreamItem[T]:
        await self._link.checkpoint_if_cancelled()
        if not (self._rows or self._has_last_page):
            position = Position(self._job_id, self._after, self._created_by)
            wait = functools.partial(_wait_for_page, position)
            rows, self._has_last_page = await self._link.run(wait)
            self._rows += rows
        if not self._rows:
            raise StopAsyncIteration
        if (number := self._rows[0][0]) > self._after + 1:
            missed, self._after = self._after + 1, number - 1
            raise StreamTruncated(self._job_id, missed, number)
        self._after = number
        return read_item(self._rows.popleft(), self._codec, self._kind)

    async def aclose(self) -> None:
        self._rows.clear()
        self._has_last_page = True


def _wait_for_page(position: Position, hub: "Hub") -> Awaitable[Page]:
    return hub.streams.wait(position)


class Streams:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waits: dict[Position, set[Wait[Page]]] = {}
        self._unread: set[Position] = set()
        self._news = Wakeup()
        self._closed = False

    async def wait(self, position: Position) -> Page:
        """The next page, once it has an item or is the last."""
        if self._closed:
            raise StoreError(CLOSED)
        wait, waits = Wait[Page](), self._waits.setdefault(position, set())
        if not waits:
            self._unread.add(position)
            self._news.wake()
        waits.add(wait)
        try:
            with lending_slot(self._store, position.job_id, wait):
                return await wait.take()
        finally:
            waits.remove(wait)
            if not waits and self._waits.get(position) is waits:
                del self._waits[position]

    @enable_ki_protection
    async def run(self, scope: trio.CancelScope) -> None:
        wakeups = self._store.wakeups
        with scope:
            while True:
                await self._news.wait()
                with (
                    wakeups.listen(Topic.STREAM, self._news),
                    wakeups.listen(Topic.ENDED, self._news),
                ):
                    await self._serve()
        self._closed = True
        self._answer_all(list(self._waits), StoreError(CLOSED))

    async def _serve(self) -> None:
        """Until no reader is left."""
        clock, poll, poll_at = self._store.clock, _SHORTEST_POLL, -math.inf
        while self._waits:
            positions, self._unread = list(self._unread), set()
            if trio.current_time() >= poll_at:
                positions, poll = list(self._waits), min(2 * poll, _LONGEST_POLL)
                poll_at = trio.current_time() + clock.poll_interval(poll)
            if answered := await self._answer(positions):
                poll = _SHORTEST_POLL
                poll_at = trio.current_time() + clock.poll_interval(poll)
            await clock.pace(_LEAST_PAUSE + (len(positions) - answered) * _PAUSE_PER_IDLE_PLACE)
            if await self._news.wait(poll_at - trio.current_time()):
                poll_at = -math.inf  # News does not say which job it is of.

    async def _answer(self, positions: list[Position]) -> int:
        """Answer the readers for whom there is something, and return at how many positions."""
        try:
            pages = await self._store.read(read_pages, positions) if positions else {}
        except StoreAway:
            return 0  # A job outlives an outage, and so does the wait for its items.
        except StoreError as error:
            self._answer_all(positions, error)
            return 0
        answered = 0
        for position in positions:
            if (page := pages.get(position)) is None:
                self._answer_all([position], not_found(position.job_id))
            elif page.items or page.is_last:
                answered += 1
                for wait in self._waits.pop(position, ()):
                    wait.give(page)
        return answered

    def _answer_all(self, positions: list[Position], error: Any) -> None:
        for position in positions:
            for wait in self._waits.pop(position, ()):
                wait.give(copy.copy(error))
