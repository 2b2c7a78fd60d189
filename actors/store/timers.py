"""What time alone brings about: jobs fall due or expire, and schedules tick."""

import math
from collections.abc import Mapping

from actors.rules.history import Failure
from actors.rules.states import FINISHED, State
from actors.rules.ticks import Cron, Interval
from actors.rules.values import MAX_ID
from actors.rules.work import NewJob, Placement
from actors.store import dependencies
from actors.store.enqueue import enqueue
from actors.store.hints import Topic
from actors.store.ledger import Ledger
from actors.store.sql import Operation
from actors.store.transaction import Transaction

_BATCH = 2000
_STAND_IN_SECONDS = 60.0

_NEXT = """
    SELECT (SELECT min(run_at) FROM actors_jobs WHERE state = 'scheduled'),
        (SELECT min(expires_at) FROM actors_jobs WHERE expires_at IS NOT NULL),
        (SELECT min(checked) FROM actors_edges WHERE checked = 0)"""
_DUE = """
    SELECT id FROM actors_jobs WHERE state = 'scheduled' AND run_at <= :now
    ORDER BY run_at LIMIT :limit {skip}"""
_PROMOTE = "UPDATE actors_jobs SET state = 'pending' WHERE id IN :ids RETURNING queue, task"
_EXPIRED = """
    SELECT id FROM actors_jobs WHERE expires_at IS NOT NULL AND expires_at <= :now
    ORDER BY expires_at LIMIT :limit"""
_CHECK_EDGES = """
    UPDATE actors_edges SET checked = 1 WHERE (job_id, needs) IN (
        SELECT job_id, needs FROM actors_edges WHERE checked = 0 LIMIT :limit {skip}
    ) RETURNING needs"""
_ADD_SCHEDULE = """
    INSERT INTO actors_schedules AS s (name, ticks, next_at) VALUES (:name, :ticks, :next_at)
    ON CONFLICT (name) DO UPDATE SET ticks = excluded.ticks, next_at = excluded.next_at
    WHERE s.ticks <> excluded.ticks"""
_CURSOR = "SELECT next_at, ticks FROM actors_schedules WHERE name = :name {lock}"
_ADVANCE = "UPDATE actors_schedules SET next_at = :next_at WHERE name = :name"

_TOO_LATE = Failure("Expired", "it expired before it started")


def time_to_next(tx: Transaction) -> Operation[float]:
    """Seconds until `fire` has something to do."""
    [times] = yield _NEXT, {}
    return min((each for each in times if each is not None), default=math.inf) - tx.now


def fire(tx: Transaction) -> Operation[bool]:
    """Do a batch of what is due. False if others had taken all of it."""
    bounds = {"now": tx.now, "limit": _BATCH}
    ledger = Ledger(tx)
    expired = [each for (each,) in (yield _EXPIRED, bounds)]
    for node in (yield from ledger.load(expired)):
        if node.expires_at is not None and node.expires_at <= tx.now:
            ledger.condemn(node, State.CANCELLED, _TOO_LATE)

    # Edges from a caller's transaction took no locks, so their jobs may have ended unseen.
    needs = {each for (each,) in (yield _CHECK_EDGES, bounds)}
    states = yield from dependencies.states_of(needs, lock=True)
    for need in needs:
        if states.get(need) in FINISHED or need not in states:
            ledger.resolve(need, states.get(need, "gone"))
    yield from ledger.conclude()

    if due := [each for (each,) in (yield _DUE, bounds)]:
        for queue, task in (yield _PROMOTE, {"ids": due}):
            tx.count(Placement(queue, task), "scheduled", "pending")
        tx.hints.add(Topic.READY)
    return bool(expired or needs or due)


def add_schedules(tx: Transaction, schedules: Mapping[str, Cron | Interval]) -> Operation[None]:
    """Give each schedule a cursor. One whose ticks have changed starts afresh."""
    for name, ticks in sorted(schedules.items()):
        next_at = min(ticks.first_after(tx.now), float(MAX_ID))
        yield _ADD_SCHEDULE, {"name": name, "ticks": str(ticks), "next_at": next_at}


def tick(tx: Transaction, name: str, ticks: Cron | Interval, job: NewJob) -> Operation[float]:
    """Enqueue the job if the schedule is due. Returns the seconds until its next tick."""
    rows = yield _CURSOR, {"name": name}
    if not rows:
        yield from add_schedules(tx, {name: ticks})
        return 0.0
    next_at: float = rows[0][0]
    if rows[0][1] != str(ticks) and tx.now < next_at + _STAND_IN_SECONDS:
        # A newer worker has changed it. This one steps in only if that one is gone.
        return next_at + _STAND_IN_SECONDS - tx.now
    if next_at <= tx.now:
        latest, next_at = ticks.advance(next_at, tx.now)
        placement, arguments, _ = job
        yield from enqueue(tx, [(placement._replace(run_at=latest), arguments, ())])
        yield _ADVANCE, {"name": name, "next_at": next_at}
    return next_at - tx.now
