"""Handles for stored jobs."""

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

from actors.client import bulk
from actors.client.following import Stream, Watch, read_item
from actors.client.links.link import Link
from actors.client.results import result_of
from actors.client.waiting import not_found
from actors.model import validation
from actors.model.errors import ActorsError, ConfigError
from actors.model.logs import LogLine
from actors.model.records import JobInfo, StepDetails
from actors.model.streams import StreamItem
from actors.model.validation import Duration
from actors.model.work import JobRef
from actors.store.jobs import cancel, find, logs, replay
from actors.store.jobs.cancel import Changed
from actors.store.jobs.replay_scope import Replay
from actors.store.jobs.run_now import run_now
from actors.store.jobs.same_job import each_unless_lost, unless_lost
from actors.store.journal import listing
from actors.store.sql.operation import Operation
from actors.store.streams.read import PAGE_ITEMS, Position, read_pages
from actors.store.workflows import signals
from actors.tasks.codec import Codec
from actors.tasks.task import AnyTask

R_co = TypeVar("R_co", covariant=True)
T = TypeVar("T")


def make_signal(
    codec: Codec, job_id: int, name: str, value: Any, unique_key: str | None
) -> signals.Signal:
    name = validation.name("name", name)
    if unique_key is not None:
        unique_key = validation.name("unique_key", unique_key, validation.MAX_KEY_BYTES)
    text = codec.write_untyped(value, f"the value of signal {name!r}")
    return signals.Signal(job_id, name, unique_key, text)


class Job(Generic[R_co]):
    """A stored call. Every method raises `JobNotFound` once the job has been deleted."""

    __slots__ = ("_codec", "_created_by", "_link", "_task", "duplicate", "id")

    def __init__(
        self,
        link: Link,
        codec: Codec,
        id: int,
        task: AnyTask | None,
        duplicate: bool,
        created_by: float = math.inf,
    ) -> None:
        self._link = link
        self._codec = codec
        self._task = task
        self.id = id
        self.duplicate = duplicate
        self._created_by = created_by

    @property
    def _ref(self) -> JobRef:
        return JobRef(self.id, self._created_by)

    def __repr__(self) -> str:
        return f"<Job {self.id}{f' {self._task.name}' if self._task else ''}>"

    async def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job to end. A cancel, or a `TimeoutError`, leaves the job alone."""
        seconds = math.inf if timeout is None else validation.patience("timeout", timeout)
        end = await self._link.run(lambda hub: hub.results.wait(self._ref, seconds))
        kind = self._task.result_type if self._task else Any
        result: R_co = result_of(end, self._codec, kind)
        return result

    def watch(self) -> Watch:
        """Iterate over the job as it is now, and then at each change of state or progress.

        Changes that come close together may be merged. The last item is the job at its end.
        """
        return Watch(self._link, self._ref)

    @overload
    def stream(self, after: int = 0, *, type: type[T]) -> Stream[T]: ...
    @overload
    def stream(self, after: int = 0, *, type: Any = Any) -> Stream[Any]: ...
    def stream(self, after: int = 0, *, type: Any = Any) -> Stream[Any]:
        """Iterate over what the job emits, past the number `after`, until the job has ended."""
        return Stream(self._link, self._codec, self._position(after), type)

    async def emitted(self, after: int = 0, limit: int = PAGE_ITEMS) -> list[StreamItem[Any]]:
        """A page of the items that its stream has now, past the number `after`. It never waits."""
        position, limit = self._position(after), validation.at_least_one("limit", limit)
        pages = await self._link.read(read_pages, [position], limit)
        if position not in pages:
            raise not_found(self.id)
        return [read_item(row, self._codec) for row in pages[position].items]

    def _position(self, after: int) -> Position:
        after = validation.integer("after", after, most=validation.MAX_ID)
        return Position(self.id, after, self._created_by)

    async def info(self) -> JobInfo:
        for info in await self._read(find.describe, [self.id]):
            return info
        raise not_found(self.id)

    async def why(self) -> str:
        """One sentence on what the job waits for, and until when if that is known."""
        from actors.store.explain.why import why  # Late, as in `methods.py`.

        return await self._read(why, self.id)

    async def logs(self, after: int = 0) -> list[LogLine]:
        """The latest 1,000 lines of its logger, oldest first, or those past the number `after`."""
        after = validation.integer("after", after, most=validation.MAX_ID)
        return await self._read(logs.read, self.id, after)

    async def steps(self, after: int = 0, limit: int = 100) -> list[StepDetails]:
        """A page of its history, with results and errors: the entries past the number `after`.

        A page stops short where results are large, so only an empty one is the last.
        """
        after = validation.integer("after", after, most=validation.MAX_COUNT)
        limit = validation.at_least_one("limit", limit)
        return await self._read(listing.read_page, self.id, after, limit)

    async def cancel(self) -> bool:
        """Cancel the job and its descendants. False if its end was already decided."""
        return await self._steer(cancel.cancel)

    async def replay(
        self, *, from_start: bool = False, from_step: str | None = None, only_failed: bool = False
    ) -> bool:
        """Run a dead or cancelled job again. False if it is in any other state.

        It keeps its stored steps, unless `from_start`, or those before `from_step`. With
        `only_failed`, it also keeps those of its spawned children that completed.
        """
        flags = (
            validation.flag("from_start", from_start),
            validation.flag("only_failed", only_failed),
        )
        if sum(flags) + (from_step is not None) > 1:
            raise ConfigError("give only one of from_start, from_step and only_failed")
        if from_step is not None:
            from_step = validation.name("from_step", from_step)
        how = Replay.ONLY_FAILED if only_failed else Replay.PLAIN
        return await self._steer(replay.replay, Replay.FROM_START if from_start else how, from_step)

    async def run_now(self) -> bool:
        """End the job's delay, backoff or snooze. False if it is in none.

        Its limits, pauses and dependencies still hold, and a workflow's sleep is not a delay.
        """
        return await self._steer(run_now)

    async def signal(
        self, name: str, value: Any = None, unique_key: str | None = None, connection: Any = None
    ) -> bool:
        """Send a value for the job to `receive`. With `connection`, do so in its open transaction.

        False if the job has ended, or has been sent this `unique_key` before.
        """
        signal = make_signal(self._codec, self.id, name, value, unique_key)
        link, one = self._link, [(self._ref, signal)]
        sent: bool | None
        if connection is None:
            [sent] = await link.write_joined(each_unless_lost, one, len(signal.value), signals.send)
        else:
            send = functools.partial(each_unless_lost, items=one, operation=signals.send)
            [sent] = await link.run_on(connection, send)
        if sent is None:
            raise not_found(self.id)
        return sent

    async def purge(self) -> bool:
        """Delete the job and its descendants. False if they are unfinished or still needed."""
        await self.info()
        return await bulk.purge_ids(self._link, [self.id]) > 0

    async def _read(self, operation: Callable[..., Operation[T | None]], *args: Any) -> T:
        """For an operation that gives None if there is no such job."""
        found: T | None = await self._link.read(unless_lost, self._ref, operation, *args)
        if found is None:
            raise not_found(self.id)
        return found

    async def _steer(self, operation: Callable[..., Operation[Changed]], *args: Any) -> bool:
        link = self._link
        report: Changed | None = await link.write(
            unless_lost, self._ref, operation, [self.id], *args
        )
        changed = (report or {}).get(self.id, not_found(self.id))
        if isinstance(changed, ActorsError):
            raise changed
        return changed
