"""Locking the jobs that are offered, and reading afresh all that decides whether they may start.

That is one round trip. It locks each group's next jobs, whichever those are by now, so workers that
have the same groups in view do not ask for the same jobs.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from actors.store.claim import ordered_keys, ready_index
from actors.store.claim.groups import Group, Lane
from actors.store.claim.ordered_keys import Turn
from actors.store.claim.outlook import Outlook
from actors.store.claim.ready_index import Order, Reading, order_of
from actors.store.claim.request import ClaimRequest
from actors.store.limits import reading
from actors.store.limits.limiters import Limiters
from actors.store.limits.reading import Counting
from actors.store.sql.operation import Operation, together
from actors.store.transaction import Transaction

# For a claim that has run without a cap's lock, since it did not yet know of the cap.
_STARTS_LATE_BY = 0.5


class Locked(NamedTuple):
    limiters: Limiters
    lanes: list[Lane]
    """Those of the lanes whose limits no other transaction had locked."""
    jobs: dict[Group, int]
    """How many of each group's first jobs are locked."""
    turns: dict[tuple[str, str], Turn]
    missed: int
    """How many of the jobs were not there to be had."""


def lock(
    tx: Transaction,
    request: ClaimRequest,
    lanes: Collection[Lane],
    wanted: Mapping[Group, int],
    *,
    may_wait: bool = False,
    only_reads: bool = False,
) -> Operation[Locked]:
    """Lock the limits of these lanes, and so many jobs of each group."""
    outlook = request.outlook
    keys = {group.key for group in wanted} - {""}
    while True:
        names = set() if only_reads else {name for lane in lanes for name in lane.rules.locks}
        (tx.lock if may_wait else tx.try_lock)(names)
        counting, known = _counting(outlook, lanes), outlook.policies
        limiters, found, turns = yield from together(
            reading.read(tx, known, keys, counting),
            ready_index.read_jobs(tx, _readings(wanted, locks=not only_reads)),
            ordered_keys.turns_of(wanted, known),
        )
        outlook.adopt(limiters.policies, request)
        if limiters.policies is known or limiters.policies.in_force == known.in_force:
            break
        may_wait = False  # What was read may not be all that matters now, and jobs are locked.

    if tx.dialect.concurrent and names - tx.locks:
        lanes = [lane for lane in lanes if lane.rules.locks <= tx.locks]
    elif counting.tasks and tx.dialect.concurrent and not only_reads:
        since = dict.fromkeys(counting.tasks, tx.now - _STARTS_LATE_BY)
        for each in limiters.unusual:
            since[each.task] = min(since[each.task], each.since)
        outlook.running_since |= since
    jobs = {group: len(each.jobs) for group, each in found.items()}
    return Locked(limiters, list(lanes), jobs, turns, outlook.confirm(found))


def _counting(outlook: Outlook, lanes: Collection[Lane]) -> Counting:
    policies = outlook.policies
    scopes = {scope for lane in lanes for scope in lane.rules.caps}
    by_lane = any(policies.of(scope.queue, scope.task).limits.cap for scope in scopes)
    if any(scope.queue and not scope.is_named for scope in scopes):
        return Counting(by_lane, None)  # Any task may have jobs in a queue.
    tasks = {task for scope in scopes for task in policies.tasks_under(scope)}
    return Counting(by_lane, {task: outlook.running_since.get(task, 0.0) for task in tasks})


def _readings(wanted: Mapping[Group, int], *, locks: bool) -> dict[Reading, list[Group]]:
    alike: dict[Reading, list[Group]] = {}
    for group, jobs in wanted.items():
        lane, rules = group.lane, group.lane.rules
        if group.picked:
            order = Order.SUSPECT if group.is_suspect else Order.PICKED
        elif (lane.is_probing or group.is_probing) and not (rules.batching or rules.ordered):
            order = Order.LEAST_FAILED
        else:
            order = order_of(lane)
        has_sizes = rules.batching is not None
        has_details = rules.has_costs or has_sizes or rules.ageing is not None
        how = tuple.__new__(Reading, (jobs, order, has_details, has_sizes, locks))
        alike.setdefault(how, []).append(group)
    return alike
