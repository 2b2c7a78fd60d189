"""Claiming jobs that are named by their ids: those that handlers await, and heirs of victims.

No turn among queues or keys applies to them, but every limit does.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from actors.model.states import SUSPECT_CRASHES, State
from actors.store.claim.groups import KeyGroup, Lane
from actors.store.claim.lines import Lines
from actors.store.claim.locking import Locker
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.scan import Scan
from actors.store.limits.limiters import Limiters
from actors.store.sql.operation import Operation

_JOBS = """
    SELECT id, state, queue, task, rank, key, crashes, token, costs FROM actors_jobs
    WHERE id IN :ids AND finished_at IS NULL"""


class Unfinished(NamedTuple):
    id: int
    state: str
    queue: str
    task: str
    rank: int
    key: str
    crashes: int
    token: int | None
    costs: str | None

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= SUSPECT_CRASHES

    def is_wanted_by(self, request: ClaimRequest) -> bool:
        if self.state != State.PENDING or (self.is_suspect and not request.takes_suspect):
            return False
        return request.serves(self.queue, self.task) and self.rank <= request.max_rank


def read_unfinished(ids: Collection[int]) -> Operation[dict[int, Unfinished]]:
    return {row[0]: Unfinished._make(row) for row in (yield _JOBS, {"ids": ids})}


def lanes_of(jobs: Collection[Unfinished]) -> dict[tuple[str, str], Lane]:
    """The lanes that these jobs would make, if there were no others."""
    lanes: dict[tuple[str, str], Lane] = {}
    for job in sorted(jobs, key=lambda job: (job.rank, job.id)):
        name = job.queue, job.task
        lanes.setdefault(name, Lane(*name, job.rank, job.key, job.id))
    return lanes


class ById:
    """Call `lock`, and then `admit` for each job that is wanted."""

    def __init__(self, limiters: Limiters, scan: Scan, locker: Locker) -> None:
        self._limiters = limiters
        self._scan = scan
        self._locker = locker
        self._groups: dict[int, KeyGroup] = {}  # By job.
        self.admitted: list[KeyGroup] = []

    def lock(
        self,
        jobs: Collection[Unfinished],
        lanes: Mapping[tuple[str, str], Lane] | None = None,
        *,
        next_batch: bool = False,
    ) -> Operation[None]:
        """Lock those that no limiter holds.

        A job of a batch task leads a batch or, with `next_batch`, stands for its group's first.
        """
        lanes = lanes or lanes_of(jobs)
        by_lane: dict[Lane, list[KeyGroup]] = {}
        batched = set()
        for job in sorted(jobs):
            group = KeyGroup.of_job(lanes[job.queue, job.task], job.rank, job.key, job.id)
            if self._limiters.policy(task=job.task).batching and not job.is_suspect:
                if group.name in batched:  # Two batches of one group could overlap.
                    continue
                batched.add(group.name)
                group.is_single = False
                if next_batch:
                    group.head = group.cursor = 0
            self._groups[job.id] = group
            by_lane.setdefault(group.lane, []).append(group)
        for lane, groups in by_lane.items():
            open_groups = (yield from self._scan.sort_out(lane, groups)).open
            yield from self._locker.lock_first([(group, 1) for group in open_groups])

    def admit(self, job: Unfinished) -> int | None:
        """The id of the job that is to start, which differs only for a batch. None if held."""
        group = self._groups.get(job.id)
        if not group or group.taken or not group.locked or not self._scan.admits(group):
            return None
        if not group.take(1):
            self._scan.is_open(group.lane, group.limiters)  # Notes how long it is now held for.
            return None
        # A suspect comes first: see `Slots.add`.
        self.admitted.insert(0 if job.is_suspect else len(self.admitted), group)
        return group.taken[0]


class ClaimById(ById):
    """A whole claim that takes nothing else. End it with `take`."""

    def __init__(self, limiters: Limiters, request: ClaimRequest, lines: Lines) -> None:
        self._result = Claimed(request.fairness.copy())
        self._lines = lines
        scan = Scan(limiters, request, self._result.fairness, lines)
        super().__init__(limiters, scan, Locker(limiters, request, self._result))

    def take(self) -> Operation[Claimed]:
        taken = yield from self._locker.take(self.admitted)
        self._lines.update(taken, has_free_slots=True)
        self._limiters.save()
        self._result.holds = self._scan.holds
        return self._result
