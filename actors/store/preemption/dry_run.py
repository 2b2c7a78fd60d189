"""A dry run of a claim: which jobs it would take, if it had slots. It locks and writes nothing."""

from typing import NamedTuple

from actors.model.limiter import Limiter
from actors.store.claim import look
from actors.store.claim.admission import Admission
from actors.store.claim.choose import choose
from actors.store.claim.claim import has_more
from actors.store.claim.lock import lock
from actors.store.claim.outlook import Outlook
from actors.store.claim.request import Claimed, ClaimRequest, Trials
from actors.store.claim.settle import settle
from actors.store.limits.stored import ScopeKey
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_MOST_TRIES = 20


class Urgent(NamedTuple):
    """A job that could start."""

    rank: int
    id: int
    task: str


def dry_run(
    tx: Transaction, request: ClaimRequest, limiters: dict[ScopeKey, Limiter]
) -> Operation[tuple[list[Urgent], list[float]]]:
    """The jobs, most urgent first, and the seconds until each limit that held one may open.

    It claims from an outlook of its own until it is full, and charges only the unsaved `limiters`.
    """
    outlook, result = Outlook(request.outlook.policies), Claimed()
    request = request._replace(outlook=outlook, trials=Trials())
    outlook.begin(request.now)
    chosen: list[Urgent] = []
    for _ in range(_MOST_TRIES):
        yield from look.look_first(tx, request)
        offer = choose(request, request.lanes(), outlook.spare)
        offer.suspects = []  # No job is stopped for one.
        locked = yield from lock(tx, outlook, offer.lanes, offer.jobs, only_reads=True)
        locked.limiters.made = limiters
        gate = Admission(request, locked)
        gate.admit_offer(offer)
        settle(request, gate, result, has_free_slots=True)
        new = [Urgent(x.rank, job, x.lane.task) for x, jobs in gate.started.items() for job in jobs]
        chosen += new
        request = request.less([job.task for job in new])
        if not (request.slots and has_more(request)):
            break
    outlook.note_opening(result.holds)
    return sorted(chosen, key=lambda job: job.rank), list(result.holds.values())
