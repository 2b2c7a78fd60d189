"""What holds pending jobs back: a limiter, or the lack of a worker that could take them."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from actors.model.limiter import HoldReason, Refusal, Scope
from actors.model.records import moment
from actors.model.snapshot import Hold
from actors.model.states import State
from actors.model.validation import MAX_ID
from actors.store.claim import ordered_keys
from actors.store.claim.admission import Admission
from actors.store.claim.groups import Group, Lane
from actors.store.claim.lock import lock
from actors.store.claim.ordered_keys import Turn
from actors.store.claim.outlook import Outlook
from actors.store.claim.request import ClaimRequest
from actors.store.limits.policies import Policies
from actors.store.limits.reading import read_policies
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.store.workers import LiveWorker, find_live_with_jobs


class Inspector(NamedTuple):
    """It puts jobs to the gate of a claim that serves no lane."""

    outlook: Outlook
    workers: list[LiveWorker]

    @classmethod
    def read(cls, tx: Transaction) -> Operation["Inspector"]:
        workers = list((yield from find_live_with_jobs(tx)).values())
        aliases = dict(pair for each in workers for pair in each.aliases.items())
        return cls(Outlook((yield from read_policies(Policies(aliases=aliases)))), workers)

    def of_limiters(
        self, tx: Transaction, lanes: Collection[Lane], groups: Collection[Group]
    ) -> Operation[tuple[list[Hold], dict[Group, list[Hold]]]]:
        """What holds whole lanes, and what holds the next job of each group."""
        for group in groups:
            if group.window and group.lane.rules.lifo:
                group.head = MAX_ID
        wanted = {group: group.jobs_per_slot for group in groups}
        locked = yield from lock(tx, self.outlook, lanes, wanted, only_reads=True)
        gate = Admission(ClaimRequest(0, 0, (), self.outlook), locked)
        of_groups = {}
        for group in groups:
            turn, refusals = gate.turn_of(group), list(gate.refusals(group))
            if ordered_keys.is_later_in(group, turn):
                refusals = [each for each in refusals if each.reason is not HoldReason.ORDER]
            of_groups[group] = [describe(each, turn) for each in refusals]
        for lane in lanes:
            gate.limiters_of_lane(lane)
        return [describe(each) for _, closed in gate.held_lanes() for each in closed], of_groups

    def of_workers(self, queue: str, task: str, ranks: Sequence[int], is_open: bool) -> Hold | None:
        """Why no worker takes a lane's jobs of these ranks. Slots matter only if one is open."""
        serving = [each for each in self.workers if each.serves(queue, task)]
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


def of_trial(queue: str, task: str, company: int) -> Hold:
    """For a suspect: see `jobs/crashes.py`."""
    turn = "alone" if company <= 1 else f"among at most {company} suspects"
    detail = f"suspected of crashing its worker, and waits its turn to run {turn}"
    return Hold(queue, task, None, HoldReason.SUSPECT, None, detail)


def describe(refusal: Refusal, turn: Turn | None = None) -> Hold:
    limiter, reason, until, cost = refusal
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
        case HoldReason.ORDER if turn:
            detail = f"ordered behind job {turn.id}, which is {turn.state}"
        case HoldReason.BATCH:
            detail = "its batch is not yet full"
        case _:
            detail, timed = "another task or queue has the next turn", False
    parts = Scope(*limiter.scope).parts()
    queue, task, key, limit = map(parts.get, ("queue", "task", "key", "limit"))
    behind = (turn.id, State(turn.state)) if turn and reason is HoldReason.ORDER else ()
    return Hold(queue, task, key, reason, moment(until) if timed else None, detail, limit, *behind)
