"""What holds pending jobs back: a limiter, or the lack of a worker that could take them."""

import math
from collections.abc import Iterable, Sequence

from actors.model.limit import Costs, read_costs
from actors.model.limiter import HoldReason, Limiter, Scope
from actors.model.records import moment
from actors.model.snapshot import Hold
from actors.store.claim.fairness import Fairness
from actors.store.claim.groups import KeyGroup, Lane
from actors.store.claim.lines import Lines
from actors.store.claim.request import ONLOOKER
from actors.store.claim.scan import JOB_COSTS, Scan
from actors.store.limits.limiters import Limiters
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.store.workers import LiveWorker, find_live_with_jobs


class Inspector:
    """Begin with `read`."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._workers: list[LiveWorker] = []
        self.limiters = Limiters(tx)

    def read(self) -> Operation[None]:
        self._workers = list((yield from find_live_with_jobs(self._tx)).values())
        self.limiters.aliases = dict(pair for x in self._workers for pair in x.aliases.items())
        yield from self.limiters.read(with_running=True)
        self._scan = Scan(self.limiters, ONLOOKER, Fairness(), Lines(self.limiters, ONLOOKER, ()))

    def of_limiters(self, lane: Lane, groups: list[KeyGroup]) -> Operation[list[list[Hold]]]:
        """For each group, what holds the job at its head."""
        yield from self._scan.sort_out(lane, groups)
        costs = {}
        if groups and self.limiters.named_limits_of(lane.task):
            costs = dict((yield JOB_COSTS, {"ids": [group.cursor for group in groups]}))
        return [list(self._holds_on(x, read_costs(costs.get(x.cursor)))) for x in groups]

    def of_whole_lane(self, lane: Lane) -> list[Hold]:
        return [describe(x, lane) for x in self._scan.limiters_of(lane) if x.capacity <= 0]

    def _holds_on(self, group: KeyGroup, costs: Costs) -> Iterable[Hold]:
        lane = group.lane
        for limiter in group.limiters:
            cost = costs.get(limiter.name, 1)
            if limiter.capacity_for(lane) <= 0 or cost > limiter.room_for(lane):
                yield describe(limiter, lane, cost, group)

    def of_workers(self, queue: str, task: str, ranks: Sequence[int], is_open: bool) -> Hold | None:
        """Why no worker takes a lane's jobs of these ranks. Slots matter only if one is open."""
        serving = [each for each in self._workers if each.serves(queue, task)]
        if not (able := [each for each in serving if not each.is_draining]):
            detail = "no worker knows this task and serves this queue"
            detail = "every worker that serves it is draining" if serving else detail
            return Hold(queue, task, None, HoldReason.NO_WORKER, None, detail)
        floor = min(each.min_priority for each in able)
        if any(-rank < floor for rank in ranks):
            source, value = max(able[0].pressure.items(), key=lambda item: item[1])
            detail = f"{source} at {value:.0%} holds priorities below {floor}"
            return Hold(queue, task, None, HoldReason.PRESSURE, None, detail)
        if is_open and all(each.is_full or each.is_at_own_cap(task) for each in able):
            detail = "each worker is at its max_in_flight, or has no free process"
            if all(each.is_full for each in able):
                detail = f"all {sum(each.concurrency for each in able)} slots are busy"
            return Hold(queue, task, None, HoldReason.SLOTS, None, detail)
        return None


def describe(limiter: Limiter, lane: Lane, cost: int = 1, group: KeyGroup | None = None) -> Hold:
    reason, until = limiter.hold_on(lane, cost)
    cap, timed = limiter.limits.cap, until < math.inf
    match reason:
        case HoldReason.PAUSE:
            detail = "paused"
        case HoldReason.RETRY_AFTER:
            detail = "a handler asked to wait"
        case HoldReason.BREAKER:
            detail = "breaker open" if timed else "breaker half-open, probing"
        case HoldReason.CAP if limiter.running < cap:
            detail = f"{limiter.running} of its cap of {cap} in use, and the next job costs {cost}"
        case HoldReason.CAP:
            detail = f"at its cap of {cap}"
        case HoldReason.RATE:
            detail = f"rate {limiter.limits.rate}"
        case HoldReason.TOO_COSTLY:
            detail = f"a job costs {cost}, and it now admits at most {limiter.largest_cost}"
        case HoldReason.ORDER if group and group.turn:
            detail = f"ordered behind job {group.turn.id}, which is {group.turn.state}"
        case HoldReason.BATCH:
            detail = "its batch is not yet full"
        case _:
            detail, timed = "another task or queue has the next turn", False
    parts = Scope(*limiter.scope).parts()
    queue, task, key, limit = map(parts.get, ("queue", "task", "key", "limit"))
    return Hold(queue, task, key, reason, moment(until) if timed else None, detail, limit)
