"""How far one process is from the bounds of a `Recycle`, be it a worker or a worker's child."""

import os
from collections.abc import Callable, Mapping, Sequence

from actors.model.recycle import Recycle
from actors.model.validation import MAX_COUNT
from actors.model.work import Claim
from actors.tasks.task import AnyTask


class Lifespan:
    def __init__(self, bounds: Recycle, pid: int) -> None:
        self.jobs_run = 0
        self._bounds = bounds
        self._pid = pid

    def why_it_is_over(self) -> str | None:
        if self._bounds.jobs and self.jobs_run >= self._bounds.jobs:
            return f"it has taken {self.jobs_run} jobs"
        # A process that is too large from the start still gets a job, or none would ever run.
        most = self._bounds.memory_bytes
        if most and self.jobs_run and (used := _resident_bytes(self._pid)) > most:
            return f"it uses {used / 1e6:.0f} MB, and the bound is {most / 1e6:.0f} MB"
        return None


class WorkerLifespan(Lifespan):
    """The worker's own. Jobs in its children count against those."""

    def __init__(
        self, bounds: Recycle, tasks: Mapping[str, AnyTask], on_end: Callable[[str], object]
    ) -> None:
        super().__init__(bounds, os.getpid())
        self._tasks = tasks
        self._on_end = on_end

    def jobs_left(self) -> int:
        """How many the next claim may take. At 0, it has asked for the worker to be replaced."""
        if reason := self.why_it_is_over():
            self._on_end(reason)
            return 0
        return (self._bounds.jobs or MAX_COUNT) - self.jobs_run

    def count(self, claims: Sequence[Claim]) -> None:
        places = [self._tasks[claim.origin.task].places[claim.phase] for claim in claims]
        self.jobs_run += len(places) - places.count("process")
        self.jobs_left()  # The last jobs may be long ones, and fill every slot.


def _resident_bytes(pid: int) -> int:
    import psutil  # An extra, which `Recycle` has checked for.

    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.NoSuchProcess:  # Whoever waits for the process hears of its death.
        return 0
