"""Claiming jobs that are named by their ids: those that handlers await, and heirs of victims.

No turn among queues or keys applies to them, but every limit does.
"""

from collections.abc import Collection
from typing import NamedTuple

from actors.model.states import SUSPECT_CRASHES, State
from actors.store.claim.admission import Admission
from actors.store.claim.groups import MANY, Group, Lane
from actors.store.claim.lines import Lines
from actors.store.claim.lock import lock
from actors.store.claim.outlook import Outlook
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.settle import settle_and_take
from actors.store.limits.policies import Policies
from actors.store.limits.reading import read_policies
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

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
        is_served = request.serves(self.queue, self.task) and self.rank <= request.max_rank
        return self.state == State.PENDING and is_served


def read_unfinished(ids: Collection[int]) -> Operation[dict[int, Unfinished]]:
    return {row[0]: Unfinished._make(row) for row in (yield _JOBS, {"ids": ids})}


class ById:
    """Call `lock`, then `admit` for each job that is wanted, and then `take`.

    It has an outlook of its own, which holds just these jobs.
    """

    gate: Admission

    def __init__(
        self, tx: Transaction, request: ClaimRequest, result: Claimed | None = None
    ) -> None:
        self._tx = tx
        self._request = request._replace(outlook=Outlook(request.aliases))
        self._outlook = self._request.outlook
        self._outlook.adopt(request.outlook.policies, request)
        self._outlook.now = request.now
        self._result = result or Claimed()
        self.groups: dict[int, Group] = {}  # By job.

    @property
    def policies(self) -> Policies:
        return self._outlook.policies

    def read_policies(self) -> Operation[None]:
        self._outlook.adopt((yield from read_policies(self.policies)), self._request)

    def lanes_of(self, jobs: Collection[Unfinished]) -> list[Lane]:
        names = sorted({(job.queue, job.task) for job in jobs})
        return [self._outlook.lane(name, self._request) for name in names]

    def lock(
        self,
        jobs: Collection[Unfinished],
        *,
        may_wait: bool = False,
        only_reads: bool = False,
        leads_batch: bool = False,
        in_lines_but: Collection[str] | None = None,
    ) -> Operation[None]:
        """A job of a batch task stands for its group's next batch, unless it `leads_batch`.

        The jobs wait in no line, unless `in_lines_but` names the limits at which none is kept.
        """
        lanes, wanted = self.lanes_of(jobs), {}
        for job in sorted(jobs):
            lane = self._outlook.lanes[job.queue, job.task]
            if not lane.rules.batching or job.is_suspect:
                group = lane.named[job.id] = Group.of_job(lane, job.rank, job.key, job.id)
                self.groups[job.id], wanted[group] = group, 1
            elif (window := self._outlook.window(lane, job.rank)) and job.key not in window.groups:
                group = self._outlook.add(window, job.key, 0, MANY)
                group.head = job.id if leads_batch else group.head
                self.groups[job.id], wanted[group] = group, lane.rules.batching.size
        request = self._request
        locked = yield from lock(
            self._tx, request, lanes, wanted, may_wait=may_wait, only_reads=only_reads
        )
        lines = Lines(locked.limiters, request, ())
        if in_lines_but is not None:  # It has not looked at the worker's other lanes.
            lines = Lines(locked.limiters, request._replace(tasks=()), lanes, in_lines_but)
        self.gate = Admission(request, locked, lines)
        self._result.locked_out = len(locked.lanes) < len(lanes)

    def admit(self, job: Unfinished) -> int | None:
        """The id of the job that is to start, which differs only for a batch. None if held."""
        group = self.groups.get(job.id)
        if not group or group in self.gate.started or not self.gate.admit(group, 1):
            return None
        return self.gate.started[group][0]

    def take(self) -> Operation[Claimed]:
        yield from settle_and_take(self._tx, self._request, self.gate, self._result, True)
        self._outlook.note_opening(self._result.holds)
        return self._result
