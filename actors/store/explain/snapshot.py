"""Reading the whole cluster, at a cost that does not grow with the number of jobs."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from actors.model.limiter import HoldReason
from actors.model.records import moment
from actors.model.snapshot import (
    ActiveJob,
    ActorInfo,
    Counts,
    Hold,
    LaneCounts,
    Percentiles,
    Snapshot,
    WorkerInfo,
)
from actors.model.states import State
from actors.store import inbox
from actors.store.claim import ready_index
from actors.store.claim.groups import Group, Lane
from actors.store.explain import old_transaction
from actors.store.explain.holds import Inspector, of_trial
from actors.store.jobs import dependencies
from actors.store.jobs.crashes import TRIAL_CRASHES
from actors.store.limits.running import FOLLOWS, HAS_SLOT
from actors.store.schema.indexes import SUSPECT
from actors.store.schema.stored_json import read_progress
from actors.store.search.dead import estimate_bytes
from actors.store.sql.operation import Operation
from actors.store.transaction import STATE_SUMS, Transaction
from actors.store.workers import worker_of

_MOST_ROWS = 200
_MOST_OVERDUE = 1000
_PENDING = list(State).index(State.PENDING)

_COUNTS = f"SELECT queue, task, {STATE_SUMS} FROM actors_counts GROUP BY queue, task ORDER BY 1, 2"
_WORKERS = """
    SELECT id, joined_at, {heard_at}, lease, {is_alive}, profile, report
    FROM actors_workers ORDER BY id"""
_ACTIVE = """
    SELECT id, task, queue, key, state, parent_id, token, failures, started_at, progress,
        children, children_left FROM actors_jobs"""
_RUNNING = f"{_ACTIVE} WHERE state = 'running' AND %s ORDER BY token LIMIT {_MOST_ROWS}"
# The first job of each batch goes before any other, or one batch could fill the list.
_IN_SLOTS = _RUNNING % HAS_SLOT
_FOLLOWING = _RUNNING % f"charged = '{FOLLOWS}'"
_BY_ID = f"{_ACTIVE} WHERE id IN :ids ORDER BY id"
_READY_SINCE = "SELECT id, run_at FROM actors_jobs WHERE id IN :ids"
# Only a worker makes a scheduled job pending, so with none running the due ones pile up here.
_OVERDUE = f"""
    SELECT queue, task, min(run_at) FROM (
        SELECT queue, task, run_at FROM actors_jobs INDEXED BY actors_scheduled
        WHERE state = 'scheduled' AND run_at <= :now ORDER BY run_at LIMIT {_MOST_OVERDUE}
    ) AS due GROUP BY queue, task ORDER BY 1, 2"""
_ON_TRIAL = f"""
    SELECT queue, task, min(company) FROM actors_jobs INDEXED BY actors_suspects
    WHERE {SUSPECT} AND crashes >= {TRIAL_CRASHES} AND company IS NOT NULL GROUP BY queue, task"""
_PAUSED = f"""
    SELECT queue, task, key FROM actors_limits WHERE is_paused = 1
    ORDER BY key LIMIT {_MOST_ROWS}"""


def take(tx: Transaction) -> Operation[Snapshot]:
    rows = [row for row in (yield _COUNTS, {}) if any(row[2:])]
    members = [
        (*row, json.loads(profile), json.loads(report or "{}"))
        for *row, profile, report in (yield _WORKERS, {"now": tx.now})
    ]
    workers = tuple(map(_worker, members))
    alive = [report for *_, is_alive, _, report in members if is_alive]

    inspector = yield from Inspector.read(tx)
    lanes = [inspector.outlook.lane(row[:2]) for row in rows if row[2 + _PENDING]]
    found = yield from ready_index.first_groups(tx, lanes, _MOST_ROWS)
    since = dict((yield _READY_SINCE, {"ids": [group.head for group in found]}))
    oldest = {(queue, task): due for queue, task, due in (yield _OVERDUE, {"now": tx.now})}
    overdue = list(oldest)
    for group in found:
        name = group.lane.name
        oldest[name] = min(oldest.get(name, tx.now), since.get(group.head, tx.now))

    running = [_active(*row) for row in (yield _IN_SLOTS, {})]
    if room := _MOST_ROWS - len(running):
        running += [_active(*row) for row in (yield _FOLLOWING, {})[:room]]
    above = yield from dependencies.ancestors([job.id for job in running if job.parent_id])
    parents = sorted({parent for _, parent in above})[-5 * _MOST_ROWS :]
    waiting = [_active(*row) for row in (yield _BY_ID, {"ids": parents})]

    totals = _total(row[2:] for row in rows)
    return Snapshot(
        at=moment(tx.now),
        counts=totals,
        queues=_total_by(0, rows),
        tasks=_total_by(1, rows),
        lanes=tuple(
            LaneCounts(queue, task, _total([counts]), moment(oldest.get((queue, task))))
            for queue, task, *counts in rows
        ),
        holds=(yield from _holds(tx, inspector, lanes, found, overdue)),
        workers=workers,
        running=tuple(sorted(running, key=lambda job: job.id)),
        waiting=tuple(job for job in waiting if job.state == State.WAITING),
        wait_time=_percentiles(report.get("wait_times", ()) for report in alive),
        run_time=_percentiles(report.get("run_times", ()) for report in alive),
        dead_bytes=(yield from estimate_bytes(totals[State.DEAD])),
        old_transaction=(yield from old_transaction.find(tx)),
    )


def _total(rows: Iterable[Sequence[int]]) -> Counts:
    sums = [sum(column) for column in zip(*rows, strict=True)] or [0] * len(State)
    return dict(zip(State, sums, strict=True))


def _total_by(column: int, rows: list[Any]) -> dict[str, Counts]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[column]].append(row[2:])
    return {name: _total(group) for name, group in sorted(groups.items())}


def _percentiles(samples: Iterable[Sequence[float]]) -> Percentiles | None:
    merged = sorted(each for sample in samples for each in sample)
    if not merged:
        return None
    return Percentiles(merged[len(merged) // 2], merged[math.ceil(len(merged) * 0.99) - 1])


def _worker(row: Sequence[Any]) -> WorkerInfo:
    worker_id, started, beat, lease, alive, profile, report = row
    return WorkerInfo(
        id=worker_id,
        name=profile["name"],
        started_at=moment(started),
        heartbeat_at=moment(beat),
        lease=lease,
        alive=bool(alive),
        concurrency=profile["concurrency"],
        running=report.get("running", 0),
        tasks=tuple(profile["tasks"]),
        queues=None if profile["queues"] is None else tuple(profile["queues"]),
        succeeded=report.get("succeeded", 0),
        failed=report.get("failed", 0),
        actors={name: ActorInfo(*each[:3]) for name, each in report.get("actors", {}).items()},
        pressure=report.get("pressure", {}),
        min_priority=report.get("min_priority"),
        draining=report.get("draining", False),
    )


def _active(*row: Any) -> ActiveJob:
    job, task, queue, key, state, parent, token, failures, started, report, children, left = row
    worker = token and worker_of(token)
    details = moment(started), read_progress(report), children or 0, left or 0
    return ActiveJob(
        job, task, queue, key or None, State(state), parent, worker, failures + 1, *details
    )


def _holds(
    tx: Transaction,
    inspector: Inspector,
    lanes: list[Lane],
    found: list[Group],
    overdue: list[tuple[str, str]],
) -> Operation[tuple[Hold, ...]]:
    has_keyed_rows = inspector.outlook.policies.has_keyed_rows
    limited = [group for group in found if group.lane.rules.is_limited or has_keyed_rows]
    of_lanes, of_groups = yield from inspector.of_limiters(tx, lanes, limited)
    paused, on_trial = yield [(_PAUSED, {}), (_ON_TRIAL, {})]
    pauses = [  # A pause shows even while it holds no job.
        Hold(queue or None, task or None, key or None, HoldReason.PAUSE, None, "paused")
        for queue, task, key in paused
    ]
    trials = [of_trial(*row) for row in on_trial]
    by_lane: dict[Lane, list[Group]] = {lane: [] for lane in lanes}
    for group in found:
        by_lane[group.lane].append(group)

    of_workers = {name: inspector.of_workers(*name, (), is_open=False) for name in overdue}
    for lane, groups in by_lane.items():
        ranks, is_open = [x.rank for x in groups], not all(map(of_groups.get, groups))
        of_workers[lane.name] = inspector.of_workers(lane.queue, lane.task, ranks, is_open)
    of_limiters = [*of_lanes, *trials, *(hold for holds in of_groups.values() for hold in holds)]
    by_scope: dict[object, Hold] = {}
    for hold in (*pauses, *sorted(of_limiters, key=lambda hold: hold.key is not None)):
        by_scope.setdefault((hold.queue, hold.task, hold.key, hold.limit, hold.reason), hold)
    detail = "no worker knows this task, so its rows wait in actors_inbox"
    for task in (yield from inbox.find_unknown_tasks(tx)):
        of_workers["", task] = Hold(None, task, None, HoldReason.NO_WORKER, None, detail)
    return (*filter(None, of_workers.values()), *list(by_scope.values())[:_MOST_ROWS])
