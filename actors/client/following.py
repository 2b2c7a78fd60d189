"""Following a job: what `Job.watch()` and `Job.stream()` give. The hub does their reading."""

import functools
import math
from collections import deque
from collections.abc import Awaitable, Sequence
from typing import Any, Generic, Self, TypeVar

from actors.client.links.hub import Hub
from actors.client.links.link import Link
from actors.client.waiting import not_found
from actors.model.errors import StreamTruncated
from actors.model.records import JobInfo, moment
from actors.model.streams import StreamItem
from actors.model.work import JobRef
from actors.store.jobs.changes import Mark
from actors.store.streams.read import Page, Position
from actors.tasks.codec import Codec

T = TypeVar("T")


class Watch:
    """What `Job.watch()` gives. It holds nothing between items, so leave it at any time."""

    def __init__(self, link: Link, job: JobRef) -> None:
        self._link = link
        self._job_id, self._created_by = job
        self._seen: Mark | None = None
        self._is_over = False

    def __aiter__(self) -> "Watch":
        return self

    async def __anext__(self) -> JobInfo:
        if self._is_over:
            raise StopAsyncIteration
        info = await self._link.run(lambda hub: hub.watches.wait(self._job_id, self._seen))
        if self._created_by < math.inf and info.created_at > moment(self._created_by):
            raise not_found(self._job_id)
        self._seen, self._is_over = Mark(info.state, info.progress), info.state.finished
        return info

    async def aclose(self) -> None:
        self._is_over = True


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


def _wait_for_page(position: Position, hub: Hub) -> Awaitable[Page]:
    return hub.streams.wait(position)
