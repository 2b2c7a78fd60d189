"""Claiming jobs that are named by their ids: those that handlers await, and heirs of victims.

No turn among queues or keys applies to them, but every limit does.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from actors.model.states import SUSPECT_CRASHES, State
from actors.store.claim.admission import Admission
from actors.store.claim.groups import MANY, Group
from actors.store.claim.lock import lock
from actors.store.claim.outlook import Outlook
from actors.store.claim.request import Claimed, ClaimRequest
from actors.store.claim.settle import settle_and_take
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


def group_of(job: Unfinished, outlook: Outlook, *, leads_batch: bool = False) -> Group:
    """Bring a job into view. One of a batch task stands for the next batch, unless it leads one."""
    lane = outlook.lane((job.queue, job.task))
    if lane.rules.batching and not job.is_suspect and (window := outlook.window(lane, job.rank)):
        if job.key not in window.groups:
            group = outlook.add(window, job.key, 0, MANY)
            group.head = job.id if leads_batch else group.head
        return window.groups[job.key]
    lane.named[job.id] = Group.of_job(lane, job.rank, job.key, job.id, job.is_suspect)
    return lane.named[job.id]


def claim_by_id(
    tx: Transaction,
    request: ClaimRequest,
    result: Claimed,
    choices: Sequence[Sequence[Unfinished]],
    *,
    may_wait: bool = False,
    leads_batch: bool = False,
    suspended: Collection[str] = (),
) -> Operation[list[int | None]]:
    """For each list, claim the first job that can start. Returns the ids of those claimed."""
    outlook = Outlook(request.outlook.policies)  # It holds just these jobs.
    wanted = sorted({job for jobs in choices for job in jobs if job.is_wanted_by(request)})
    groups = {job: group_of(job, outlook, leads_batch=leads_batch) for job in wanted}
    if not groups:
        return [None] * len(choices)

    # It has not looked at the worker's other lanes, so in a line they count as another worker's.
    request, outlook.now = request._replace(outlook=outlook, tasks=()), request.now
    jobs_of = {group: group.jobs_per_slot for group in groups.values()}
    locked = yield from lock(tx, outlook, outlook.lanes.values(), jobs_of, may_wait=may_wait)
    result.locked_out |= len(locked.lanes) < len(outlook.lanes)
    gate, claimed = Admission(request, locked, suspended), []
    for jobs in choices:
        untaken = (x for job in jobs if (x := groups.get(job)) and x not in gate.started)
        claimed.append(next((gate.started[x][0] for x in untaken if gate.admit(x, 1)), None))
    yield from settle_and_take(tx, request, gate, result, has_free_slots=True)
    outlook.note_opening(result.holds)
    return claimed
