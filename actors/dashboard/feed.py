"""What the dashboard knows about the cluster, and how little it reads to know it."""

import reprlib
from collections import deque
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import trio

import actors
from actors import State
from actors.support.error_groups import error_pattern
from actors.support.paging import visit_jobs

DEAD_PER_LANE = 100
_LANES_PER_READ = 10
# A job that dies as another is replayed or purged leaves the count as it was.
_DEAD_LASTS = 10.0
_HISTORY = 300
# Longer than this without a heartbeat, and a worker's last rate no longer counts.
_RATE_LASTS = 3.0


@dataclass(frozen=True)
class DeadGroup:
    """Dead jobs of one lane with one error. `partial` if the lane has more than were read."""

    queue: str
    task: str
    pattern: str
    error: str = field(compare=False)
    ids: tuple[int, ...] = field(compare=False)
    latest: datetime = field(compare=False)
    partial: bool = field(compare=False)


class ListedJob(NamedTuple):
    """As much of a job as a list shows. A hundred whole ones can take a gigabyte."""

    id: int
    queue: str
    task: str
    state: State
    attempts: int
    created_at: datetime
    finished_at: datetime | None
    error: str
    glimpse: str  # Of its arguments.


class _Pace(NamedTuple):
    at: datetime
    succeeded: int
    failed: int
    rates: tuple[float, float] | None


class _Read(NamedTuple):
    dead: int
    at: float


class Feed:
    def __init__(self, client: actors.Client) -> None:
        self.client = client
        self.snapshot: actors.Snapshot | None = None
        self.read_at = self._charted_at = trio.current_time()
        self.problem = ""
        self.succeeded: deque[float] = deque(maxlen=_HISTORY)
        self.failed: deque[float] = deque(maxlen=_HISTORY)
        self._paces: dict[int, _Pace] = {}
        self._dead: dict[tuple[str, str], list[DeadGroup]] = {}
        self._dead_reads: dict[tuple[str, str], _Read] = {}

    @property
    def dead(self) -> list[DeadGroup]:
        groups = (group for lane in self._dead.values() for group in lane)
        return sorted(groups, key=lambda group: (-len(group.ids), group.task, group.pattern))

    async def read(self) -> None:
        snapshot = await self.client.snapshot()
        self._measure(snapshot)
        self.snapshot, self.read_at, self.problem = snapshot, trio.current_time(), ""

    def forget_dead(self) -> None:
        """Read them again: a replayed job can die anew and leave the count as it was."""
        self._dead_reads.clear()

    async def read_dead(self) -> bool:
        """Read some lanes: first any whose dead count has changed, and say whether one had."""
        lanes = self.snapshot.lanes if self.snapshot else ()
        counts = {(x.queue, x.task): x.counts[State.DEAD] for x in lanes if x.counts[State.DEAD]}
        self._dead = {lane: groups for lane, groups in self._dead.items() if lane in counts}
        known = self._dead_reads = {x: n for x, n in self._dead_reads.items() if x in counts}
        # `known` is in order of reading, so a lane that keeps changing cannot starve the others.
        changed = [x for x in counts if x not in known]
        changed += [x for x in known if known[x].dead != counts[x]]
        old = [x for x in known if trio.current_time() - known[x].at > _DEAD_LASTS]
        for lane in list(dict.fromkeys(changed + old))[:_LANES_PER_READ]:
            queue, task = lane
            jobs = await list_jobs(
                self.client, state=State.DEAD, queue=queue, task=task, limit=DEAD_PER_LANE
            )
            self._dead[lane] = _group(jobs, partial=counts[lane] > DEAD_PER_LANE)
            known.pop(lane, None)
            known[lane] = _Read(counts[lane], trio.current_time())
        return bool(changed)

    def _measure(self, snapshot: actors.Snapshot) -> None:
        """Rates run from heartbeat to heartbeat, so they do not beat against our own polling."""
        paces = {}
        for worker in snapshot.workers:
            pace = _Pace(worker.heartbeat_at, worker.succeeded, worker.failed, None)
            newcomer = _Pace(worker.started_at, 0, 0, None) if self.snapshot else pace
            last = self._paces.get(worker.id, newcomer)
            if (elapsed := (pace.at - last.at).total_seconds()) > 0:
                gained = pace.succeeded - last.succeeded, pace.failed - last.failed
                pace = pace._replace(rates=(gained[0] / elapsed, gained[1] / elapsed))
            elif (snapshot.at - pace.at).total_seconds() < _RATE_LASTS:
                pace = last
            paces[worker.id] = pace
        self._paces = paces
        # Keys bring reads forward, which must not make the charts run faster.
        if self.snapshot and trio.current_time() - self._charted_at > 0.9:
            self._charted_at = trio.current_time()
            rates = [pace.rates for pace in paces.values() if pace.rates]
            self.succeeded.append(sum(succeeded for succeeded, _ in rates))
            self.failed.append(sum(failed for _, failed in rates))


async def list_jobs(client: actors.Client, *, limit: int, **filters: Any) -> list[ListedJob]:
    listed: list[ListedJob] = []
    await visit_jobs(client, lambda job: listed.append(abridge(job)), limit, **filters)
    return listed


def abridge(job: actors.JobInfo) -> ListedJob:
    error = str(job.errors[-1])[:300] if job.errors else ""
    glimpse = ", ".join(f"{name}={reprlib.repr(value)}" for name, value in job.arguments.items())
    times = job.created_at, job.finished_at
    return ListedJob(job.id, job.queue, job.task, job.state, job.attempts, *times, error, glimpse)


def _group(jobs: list[ListedJob], *, partial: bool) -> list[DeadGroup]:
    alike: dict[str, list[ListedJob]] = {}
    for job in jobs:
        alike.setdefault(error_pattern(job.error), []).append(job)
    return [
        DeadGroup(
            queue=members[0].queue,
            task=members[0].task,
            pattern=pattern,
            error=pattern if len({job.error for job in members}) > 1 else members[0].error,
            ids=tuple(job.id for job in members),
            latest=max(job.finished_at or job.created_at for job in members),
            partial=partial,
        )
        for pattern, members in alike.items()
    ]
