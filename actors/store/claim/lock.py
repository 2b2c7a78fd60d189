"""Locking the jobs that are offered, and reading afresh all that decides whether they may start.

That is one round trip. It seeks each group's next jobs, whichever those are by now, so workers that
have the same groups in view do not ask for the same jobs. With no other worker about, it names the
jobs of small groups instead, which is a twentieth faster for a mix of many keys.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from actors.store.claim import ordered_keys, ready_index
from actors.store.claim.groups import Group, Lane
from actors.store.claim.ordered_keys import Turn
from actors.store.claim.outlook import Outlook
from actors.store.claim.ready_index import UNEXPIRED, Order, Reading, order_of
from actors.store.limits import reading
from actors.store.limits.limiters import Limiters
from actors.store.limits.reading import Counting
from actors.store.schema.indexes import READY
from actors.store.sql.operation import Operation, together
from actors.store.transaction import Transaction

# For a claim that has run without a cap's lock, since it did not yet know of the cap.
_STARTS_LATE_BY = 0.5
_MOST_NAMED = 4  # Of one group. For more, a seek costs less.

# `IS TRUE` keeps this on the primary key. Each row says where it belongs, since it may have moved.
_NAMED = f"""
    SELECT id, queue, task, rank, key FROM actors_jobs
    WHERE id IN :ids AND ({READY} AND {UNEXPIRED}) IS TRUE {{skip}}"""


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
    outlook: Outlook,
    lanes: Collection[Lane],
    wanted: Mapping[Group, int],
    *,
    may_wait: bool = False,
    only_reads: bool = False,
) -> Operation[Locked]:
    """Lock the limits of these lanes, and so many jobs of each group."""
    keys = {group.key for group in wanted} - {""}
    while True:
        names = set() if only_reads else {name for lane in lanes for name in lane.rules.locks}
        (tx.lock if may_wait else tx.try_lock)(names)
        counting, known = _counting(outlook, lanes), outlook.policies
        ordered = [(x.lane.task, x.key) for x in wanted if x.lane.rules.ordered and x.key]
        alike, named = _readings(outlook, wanted, locks=not only_reads)
        limiters, found, gone, turns = yield from together(
            reading.read(tx, known, keys, counting),
            ready_index.read_jobs(tx, alike),
            _lock_named(tx, named),
            ordered_keys.find_turns(ordered, known),
        )
        outlook.adopt(limiters.policies)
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
    jobs = named | dict.fromkeys(gone, 0) | {x: len(each.jobs) for x, each in found.items()}
    if gone:  # The next claim seeks, and so sees what those groups have left.
        outlook.note_miss()
    return Locked(limiters, list(lanes), jobs, turns, outlook.confirm(found) + len(gone))


def _counting(outlook: Outlook, lanes: Collection[Lane]) -> Counting:
    policies = outlook.policies
    scopes = {scope for lane in lanes for scope in lane.rules.caps}
    by_lane = any(policies.of(scope.queue, scope.task).limits.cap for scope in scopes)
    if any(scope.queue and not scope.is_named for scope in scopes):
        return Counting(by_lane, None)  # Any task may have jobs in a queue.
    tasks = {task for scope in scopes for task in policies.tasks_under(scope)}
    return Counting(by_lane, {task: outlook.running_since.get(task, 0.0) for task in tasks})


def _lock_named(tx: Transaction, named: Mapping[Group, int]) -> Operation[list[Group]]:
    """Returns the groups of which any job was not there."""
    if not named:
        return []
    expected = {
        (job, x.lane.queue, x.lane.task, x.rank, x.key): x
        for x, jobs in named.items()
        for job in x.jobs[:jobs]
    }
    rows = set((yield _NAMED, {"ids": [each[0] for each in expected], "now": tx.now_if_known}))
    return [group for row, group in expected.items() if row not in rows]


def _readings(
    outlook: Outlook, wanted: Mapping[Group, int], *, locks: bool
) -> tuple[dict[Reading, list[Group]], dict[Group, int]]:
    """The groups to seek in, and those whose jobs to name."""
    named: dict[Group, int] = {}
    most_named = _MOST_NAMED if locks and not outlook.is_shared else 0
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
        if order is Order.OLDEST and not has_details and jobs <= min(most_named, len(group.jobs)):
            named[group] = jobs
        else:
            how = tuple.__new__(Reading, (jobs, order, has_details, has_sizes, locks))
            alike.setdefault(how, []).append(group)
    return alike, named
