"""Reading jobs' streams. One loop reads the store for every reader of a client.

Readers at the same place in a stream share one page. A reader that is busy with its items is in no
round, so nothing is buffered for it. While no item comes, all of them cost one query a second.
"""

import copy
import math
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from actors.client.results import not_found
from actors.client.waiting import Wait, lending_slot
from actors.model.errors import StoreAway, StoreError
from actors.store.store import CLOSED, Store
from actors.store.streams.read import Page, Position, read_pages
from actors.store.wakeups import Topic, Wakeup

# Behind a pooler no wakeup comes. So the loop looks soon after an item, and then ever less often.
_SHORTEST_POLL, _LONGEST_POLL = 0.05, 1.0
_LEAST_PAUSE, _PAUSE_PER_IDLE_PLACE = 0.001, 50e-6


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
