"""Locking the jobs that are offered, and reading afresh all that decides whether they may start.

That is one round trip. Jobs whose ids are known are locked by those. Where other workers take from
the same groups, or more must be read of each job, it locks a group's next jobs, whichever they are.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from actors.model.limiter import Scope
from actors.store.claim import ordered_keys, ready_index
from actors.store.claim.groups import Details, Group, Lane
from actors.store.claim.ordered_keys import Turn
from actors.store.claim.outlook import Outlook
from actors.store.claim.ready_index import UNEXPIRED, Found, Order, Reading, order_of
from actors.store.claim.request import ClaimRequest
from actors.store.limits import reading
from actors.store.limits.limiters import Limiters
from actors.store.limits.reading import Counting
from actors.store.schema.indexes import READY
from actors.store.sql.operation import Operation, together
from actors.store.transaction import Transaction

_MOST_BY_ID = 4  # Of one group. For more, a seek costs less.
# For a claim that has run without a cap's lock, since it did not yet know of the cap.
_STARTS_LATE_BY = 0.5
_LOCKED_ELSEWHERE_SECONDS = 0.05

# `IS TRUE` keeps these on the primary key. A replacement can move a job to another queue, and a
# failover can give its id to another job, so each row says where it belongs.
_BY_ID = f"""
    SELECT id, queue, task, rank, key FROM actors_jobs
    WHERE id IN :ids AND ({READY} AND {UNEXPIRED}) IS TRUE """
_PICKED = f"""
    SELECT id, queue, task, rank, key, run_at, costs, 0 FROM actors_jobs
    WHERE id IN :ids AND (state = 'pending' AND {UNEXPIRED}) IS TRUE """


class Locked(NamedTuple):
    limiters: Limiters
    lanes: list[Lane]
    """Those of the lanes whose limits no other transaction had locked."""
    jobs: dict[Group, int]
    """How many of each group's first jobs are locked."""
    turns: dict[tuple[str, str], Turn]
    missed: int
    """How many of the jobs were not there to be had."""


def has_ids(group: Group, jobs: int) -> bool:
    """Whether the group's next jobs are better named than sought, if no other worker takes them."""
    return jobs <= len(group.jobs) and jobs <= _MOST_BY_ID and not group.lane.rules.lifo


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
            _find(tx, outlook, wanted, locks=not only_reads),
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
    jobs, missed = take_note(outlook, wanted, found)
    return Locked(limiters, list(lanes), jobs, turns, missed)


def _counting(outlook: Outlook, lanes: Collection[Lane]) -> Counting:
    policies = outlook.policies
    scopes = {scope for lane in lanes for scope in lane.rules.caps}
    by_lane = any(policies.of(scope.queue, scope.task).limits.cap for scope in scopes)
    if any(scope.queue and not scope.is_named for scope in scopes):
        return Counting(by_lane, None)  # Any task may have jobs in a queue.
    tasks = {task for scope in scopes for task in policies.tasks_under(scope)}
    return Counting(by_lane, {task: outlook.running_since.get(task, 0.0) for task in tasks})


def _find(
    tx: Transaction, outlook: Outlook, wanted: Mapping[Group, int], *, locks: bool
) -> Operation[dict[Group, Found]]:
    """Groups are left out whose jobs were named, and were all there."""
    picked: list[Group] = []
    named: list[Group] = []
    alike: dict[Reading, list[Group]] = {}
    is_shared = outlook.is_shared
    for group, jobs in wanted.items():
        lane, rules = group.lane, group.lane.rules
        has_details = rules.has_costs or rules.batching is not None
        is_probe = (lane.is_probing or group.is_probing) and not (rules.batching or rules.ordered)
        if group.is_picked:
            picked.append(group)
        elif is_shared or has_details or is_probe or not has_ids(group, jobs):
            order = Order.LEAST_FAILED if is_probe else order_of(lane)
            how = tuple.__new__(Reading, (jobs, order, has_details, bool(rules.batching), locks))
            alike.setdefault(how, []).append(group)
        else:
            named.append(group)
    suffix = "{skip}" if locks else ""
    sought, of_named, of_picked = yield from together(
        ready_index.read_jobs(tx, alike),
        _find_named(tx, _BY_ID + suffix, named, wanted),
        _find_named(tx, _PICKED + suffix, picked, wanted),
    )
    found: dict[Group, Found] = sought | of_named
    if of_picked:  # One that was a suspect may since have been replayed, and be in a group too.
        others = {job for each in found.values() for job in each.jobs}
        others.update(job for group in named for job in group.jobs[: wanted[group]])
        found |= {x: y if others.isdisjoint(y.jobs) else Found([]) for x, y in of_picked.items()}
    return found


def _find_named(
    tx: Transaction, statement: str, groups: list[Group], wanted: Mapping[Group, int]
) -> Operation[dict[Group, Found]]:
    expected = [
        (job, x.lane.queue, x.lane.task, x.rank, x.key)
        for x in groups
        for job in x.jobs[: wanted[x]]
    ]
    if not expected:
        return {}
    rows = yield statement, {"ids": [each[0] for each in expected], "now": tx.now_if_known}
    if set(rows).issuperset(expected):
        return {}
    details = {row[:5]: row[5:] for row in rows}
    found = {}
    for group in groups:
        place = *group.lane.name, group.rank, group.key
        jobs = [job for job in group.jobs[: wanted[group]] if (job, *place) in details]
        own = [Details(*details[job, *place]) for job in jobs] if group.is_picked else ()
        found[group] = Found(jobs, own)
    return found


def take_note(
    outlook: Outlook, wanted: Mapping[Group, int], found: Mapping[Group, Found]
) -> tuple[dict[Group, int], int]:
    """Put the jobs that were found first in their groups. Returns their numbers, and the misses."""
    counts, missed = dict(wanted), 0
    for group, (jobs, details, how) in found.items():
        counts[group] = count = len(jobs)
        asked = wanted[group]
        if count == asked and how is None and not details:
            continue
        if how and how.order is Order.LEAST_FAILED and jobs:
            group.pick(jobs, details)
        elif how:
            missed += max(0, min(asked, len(group.jobs) + group.unseen) - count)
            if not group.confirm(jobs, details, asked):
                outlook.note_miss()
        elif group.is_picked:
            missed += not jobs
            group.pick(jobs, details)
            if not jobs and group.window:  # It would be picked again at once.
                scope = Scope(*group.lane.name, group.key)
                outlook.hold(group, outlook.now + _LOCKED_ELSEWHERE_SECONDS, scope)
        else:
            group.jobs[:asked], group.details = jobs, ()
            missed += asked - count
            outlook.note_miss()
        if not (group.jobs or group.unseen):
            outlook.drop(group)
    return counts, missed
