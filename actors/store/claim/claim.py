"""Claiming: choosing the jobs that start now, and taking them, in one transaction.

A lane is the pending jobs of one task in one queue, and its head is the first of them
(`ready_index.py`). A limiter keeps the pause, rate, cap and breaker of a queue, a task or a key.
It is open while it lets jobs start, and otherwise holds them. A token is a claim's own number.

A worker with 4 free slots serves `mail`, which has a rate with 1 start left, and `resize`:

1. Plan. The counts show two lanes with pending jobs, and the ready index gives the head of each.
2. Lock the limits. `mail` has one, so no other worker can claim it until we commit.
3. Choose (`choose.py`). The next jobs of both lanes are locked and admitted oldest first. After
   one `mail` its limiter has no capacity left, so the other three are `resize`.
4. Take (`take.py`). The four become `running` under this claim's token, and the rate is charged.

The worker keeps the plan. With it, the next claim sends steps 1 to 3 as one round trip, and step 4
with the commit. A plan is plain if it is one lane, with one priority, no keys and no limits. There
is then nothing to choose, and the whole claim is one statement.
"""

import math
from collections.abc import Sequence

from actors.model.limiter import Scope
from actors.model.work import Outcome
from actors.store.claim import ready_index
from actors.store.claim.choose import Chooser
from actors.store.claim.groups import KeyGroup, Lane
from actors.store.claim.locking import Locker
from actors.store.claim.request import Claimed, ClaimRequest, Plan
from actors.store.claim.take import take_next_of_plain_lane
from actors.store.jobs.finish import finish
from actors.store.limits.limiters import Limiters
from actors.store.limits.stored import lock_name
from actors.store.sql.operation import Operation, reads_clock_itself, together
from actors.store.transaction import Transaction

# With more lanes than this, locking jobs of each in advance costs more than the trip it saves.
_MOST_LANES_IN_ADVANCE = 16


@reads_clock_itself
def finish_and_claim(
    tx: Transaction, outcomes: Sequence[Outcome], request: ClaimRequest
) -> Operation[Claimed | None]:
    """Store outcomes, and claim jobs for the slots that they free. None if no claim was tried."""
    if request.slots and request.expects_jobs and request.waits_for_locks:
        # Limits are always locked before jobs, or two workers could wait for each other.
        locks = request.plan.locks
        lanes = request.not_held(request.plan.lanes) if locks else ()
        tx.lock({lock_name(scope) for x in lanes for scope in locks.get((x.queue, x.task), ())})
    if outcomes:
        yield from finish(tx, outcomes)
    if not request.slots or not (request.expects_jobs or tx.made_ready):
        return None
    # Finishing has locked jobs, so by the same rule it is too late to wait for another limit.
    return (yield from _claim(tx, request, may_wait=request.waits_for_locks and not outcomes))


def _claim(tx: Transaction, request: ClaimRequest, *, may_wait: bool) -> Operation[Claimed]:
    plan, limiters = request.plan, Limiters(tx, request.aliases)
    is_stale = request.plan_is_stale or tx.made_ready
    result = Claimed(request.fairness, plan, looked_afresh=is_stale)

    # An operation does nothing until it is yielded from, so `read_limits` runs below, or never.
    read_limits: Operation[object]
    if is_stale and (plan.is_plain or not request.not_held(plan.lanes)):
        # The old plan names no jobs to lock in advance, so make the new one first.
        lanes, _ = yield from together(_find_lanes(tx, request), limiters.read())
        plan = result.plan = _make_plan(lanes, limiters)
        is_stale = False
        read_limits = limiters.lock_and_read(request.not_held(plan.lanes), wait=may_wait)
    else:
        read_limits = limiters.read(with_running=plan.has_caps)
    if plan.is_plain:
        yield from take_next_of_plain_lane(tx, request, result)
        return result
    if not request.not_held(plan.lanes):
        return result

    # One round trip reads the limits, locks the likely jobs, and renews a stale plan.
    lock_jobs = _lock_in_advance(tx, request, plan)
    if is_stale:
        find_lanes = _find_lanes(tx, request)
        _, locked_in_advance, lanes = yield from together(read_limits, lock_jobs, find_lanes)
        plan = result.plan = _make_plan(lanes, limiters)
    else:
        _, locked_in_advance = yield from together(read_limits, lock_jobs)
        plan = result.plan = _make_plan(plan.lanes, limiters)

    # This takes no round trip unless the old plan has missed a limit.
    lanes = request.not_held(plan.lanes)
    if locked_by_others := (yield from limiters.lock_and_read(lanes, wait=may_wait)):
        result.locked_out = True
        lanes = [x for x in lanes if locked_by_others.isdisjoint(limiters.locks_of(x))]
    result.fairness = request.fairness.copy()
    locker = Locker(limiters, request, result, locked_in_advance)
    yield from Chooser(limiters, request, lanes, locker, result).claim()
    limiters.save()
    return result


def _find_lanes(tx: Transaction, request: ClaimRequest) -> Operation[list[Lane]]:
    if tx.made_ready:
        tx.write_counts()  # Lanes are found by their counts.
    lanes = yield from ready_index.ready_lanes()
    return [lane for lane in lanes if request.serves(lane.queue, lane.task)]


def _make_plan(lanes: Sequence[Lane], limiters: Limiters) -> Plan:
    # A resume wakes the workers, which then make a new plan.
    lanes = [lane for lane in lanes if not limiters.is_paused(lane.queue, lane.task)]
    locks = {(x.queue, x.task): scopes for x in lanes if (scopes := limiters.locks_of(x))}
    most_at_once = {}
    # A lane's next jobs can be foretold only if it is one key group, taken oldest first.
    for lane in lanes if len(lanes) <= _MOST_LANES_IN_ADVANCE else ():
        if lane.head and not lane.has_more_groups and _goes_oldest_first(lane, limiters):
            most_at_once[lane.queue, lane.task] = limiters.most_at_once(lane.queue, lane.task)
    is_plain = len(lanes) == len(most_at_once) == 1 and _is_plain(lanes[0], limiters)
    has_caps = limiters.any_capped({scope for scopes in locks.values() for scope in scopes})
    return Plan(tuple(lanes), is_plain, locks, has_caps, most_at_once)


def _goes_oldest_first(lane: Lane, limiters: Limiters) -> bool:
    """And one at a time, as against in batches or by the turn of an ordered key."""
    of_task = limiters.policy(task=lane.task)
    return not (limiters.policy(lane.queue).lifo or of_task.ordered or of_task.batching)


def _is_plain(lane: Lane, limiters: Limiters) -> bool:
    scopes = Scope(lane.queue), Scope("", lane.task), Scope(lane.queue, lane.task)
    if lane.task in limiters.aliases:  # The one statement looks for limits under one name only.
        return False
    return not (lane.key or lane.has_suspects or any(x in limiters.stored for x in scopes))


def _lock_in_advance(
    tx: Transaction, request: ClaimRequest, plan: Plan
) -> Operation[list[KeyGroup]]:
    """Lock the jobs that the plan expects to take, before it is known what the limits allow."""
    if not (tx.pipelined and plan.most_at_once):
        return []
    lanes = request.not_held(plan.lanes)
    # One job past each lane's share shows which lane has the next oldest.
    share = math.ceil(request.slots / len(lanes)) + (len(lanes) > 1)
    by_depth: dict[int, list[KeyGroup]] = {}
    for lane in lanes:
        most = request.local_capacity_of(lane.task, share)
        if depth := min(most, plan.most_at_once.get((lane.queue, lane.task), 0)):
            by_depth.setdefault(depth, []).append(lane.first_group())
    yield from together(
        *[ready_index.lock_next(tx, same, depth, lifo=False) for depth, same in by_depth.items()]
    )
    return [group for same in by_depth.values() for group in same]
