"""Handles for stored jobs."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from actors.client import bulk
from actors.client.results import not_found, result_of
from actors.client.watches import Watch
from actors.model import validation
from actors.model.errors import ActorsError
from actors.model.records import JobInfo
from actors.model.validation import Duration
from actors.store.jobs import cancel_and_replay, find
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.tasks.task import AnyTask

if TYPE_CHECKING:
    from actors.client.methods import Methods

R_co = TypeVar("R_co", covariant=True)


class Job(Generic[R_co]):
    """A stored call. Every method raises `JobNotFound` once the job has been deleted."""

    __slots__ = ("_client", "_task", "duplicate", "id")

    def __init__(self, client: "Methods", id: int, task: AnyTask | None, duplicate: bool) -> None:
        self._client = client
        self._task = task
        self.id = id
        self.duplicate = duplicate

    def __repr__(self) -> str:
        return f"<Job {self.id}{f' {self._task.name}' if self._task else ''}>"

    async def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the job to end. A cancel, or a `TimeoutError`, leaves the job alone."""
        seconds = math.inf if timeout is None else validation.patience("timeout", timeout)
        end = await self._client._link.run(lambda hub: hub.results.wait(self.id, seconds))
        kind = self._task.result_type if self._task else Any
        result: R_co = result_of(end, self._client._codec, kind)
        return result

    def watch(self) -> Watch:
        """Iterate over the job as it is now, and then at each change of state or progress.

        Changes that come close together may be merged. The last item is the job at its end.
        """
        return Watch(self._client._link, self.id)

    async def info(self) -> JobInfo:
        for info in await self._client._link.read(find.describe, [self.id]):
            return info
        raise not_found(self.id)

    async def cancel(self) -> bool:
        """Cancel the job and its descendants. False if its end was already decided."""
        return await self._steer(cancel_and_replay.cancel)

    async def replay(self) -> bool:
        """Run a dead or cancelled job again. False if it is in any other state."""
        return await self._steer(cancel_and_replay.replay)

    async def purge(self) -> bool:
        """Delete the job and its descendants. False if they are unfinished or still needed."""
        await self.info()
        return await bulk.purge_ids(self._client._link, [self.id]) > 0

    async def _steer(
        self, operation: Callable[[Transaction, Sequence[int]], Operation[cancel_and_replay.Report]]
    ) -> bool:
        report = await self._client._link.write(operation, [self.id])
        changed = report.get(self.id, not_found(self.id))
        if isinstance(changed, ActorsError):
            raise changed
        return changed
