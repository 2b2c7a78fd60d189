"""Schedules: those in workers' code, and stored ones, which any worker ticks.

Each name has one row, with its next tick and the `ticks` that this was worked out from. Whoever
changes a schedule or ticks it locks that row, so each tick makes one job.

The row also has the stored definition, and a copy of the one in code for clients to list and run.
A stored definition beats the one in code.
"""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from actors.model.errors import ConfigError
from actors.model.records import moment
from actors.model.recurrence import Cron, Interval, read_ticks, read_when
from actors.model.schedules import Definition, ScheduleInfo
from actors.model.validation import MAX_ID, brief
from actors.model.work import NewJob
from actors.spelling import suggest
from actors.store import workers
from actors.store.jobs.enqueue import enqueue
from actors.store.schema.stored_json import read_job, write_job
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_MOST_AT_ONCE = 100
_STAND_BY_SECONDS = 10.0

_NEXT_STORED = """
    SELECT name, next_at FROM actors_schedules
    WHERE stored IS NOT NULL AND paused = 0 AND NOT name IN :passed_over
    ORDER BY next_at LIMIT :limit"""
_CURSORS = """
    SELECT name, ticks, next_at, stored IS NOT NULL OR paused = 1
    FROM actors_schedules WHERE name IN :names"""
# A row that an upgrade kept may have only its place, until a worker declares it again.
_ROWS = """
    SELECT name, ticks, next_at, paused, last_at, last_job_id, coded, stored
    FROM actors_schedules WHERE coalesce(stored, coded) IS NOT NULL"""
_ALL_ROWS = f"{_ROWS} ORDER BY name"
_NAMED_ROWS = f"{_ROWS} AND name IN :names ORDER BY name"
_LOCK = "SELECT name FROM actors_schedules WHERE name = :name {lock}"
_LOCK_UNLOCKED = "SELECT name FROM actors_schedules WHERE name IN :names {skip}"
# The update changes nothing, but takes the lock.
_ADD_OR_LOCK = """
    INSERT INTO actors_schedules AS s (name, ticks, next_at) VALUES (:name, :ticks, :next_at)
    ON CONFLICT (name) DO UPDATE SET ticks = s.ticks"""
_RESTART_IF_CHANGED = """
    UPDATE actors_schedules SET ticks = :ticks, next_at = :next_at
    WHERE name = :name AND ticks <> :ticks"""
_DELETE = "DELETE FROM actors_schedules WHERE name = :name"


class _Row(NamedTuple):
    name: str
    ticks: str
    next_at: float
    paused: int
    last_at: float | None
    last_job_id: int | None
    coded: str | None
    stored: str | None

    def job(self) -> NewJob:
        return _load_job(self.stored or self.coded or "")


class Due(NamedTuple):
    names: list[str]
    wait: float
    """The seconds until any other may be."""


# For workers. `in_code` is what the calling worker was given.


def declare(tx: Transaction, in_code: Mapping[str, Definition]) -> Operation[None]:
    """Where workers differ about a schedule, the one that does this last wins."""
    if not in_code:
        return
    for name, definition in sorted(in_code.items()):
        tx.defer(_ADD_OR_LOCK, _fresh_cursor(tx, name, definition.ticks))
        _set(tx, name, coded=_write(definition))
    for row in (yield from _read(in_code)):
        if not row.stored:
            tx.defer(_RESTART_IF_CHANGED, _fresh_cursor(tx, row.name, in_code[row.name].ticks))


def find_due(
    tx: Transaction, in_code: Mapping[str, Definition], passed_over: Collection[str]
) -> Operation[Due]:
    """The schedules that this worker should call `tick` for."""
    next_at = dict((yield _NEXT_STORED, {"passed_over": passed_over, "limit": _MOST_AT_ONCE}))
    if own := {name: each for name, each in in_code.items() if name not in passed_over}:
        next_at |= yield from _next_in_code(tx, own)
    due = [name for name, at in next_at.items() if at <= tx.now]
    return Due(due, min((at for at in next_at.values() if at > tx.now), default=math.inf) - tx.now)


def _next_in_code(
    tx: Transaction, in_code: Mapping[str, Definition]
) -> Operation[dict[str, float]]:
    """When this worker has to see to each. That is now, for one that it has to declare again."""
    next_at = dict.fromkeys(in_code, tx.now)
    changed = {}
    for name, ticks, at, is_stored_or_paused in (yield _CURSORS, {"names": in_code}):
        if is_stored_or_paused:
            del next_at[name]
        elif ticks == str(in_code[name].ticks):
            next_at[name] = at
        else:
            changed[name] = ticks
    for name in (yield from _upheld(tx, changed)):
        next_at[name] = tx.now + _STAND_BY_SECONDS
    return next_at


def _upheld(tx: Transaction, changed: Mapping[str, str]) -> Operation[set[str]]:
    """Another worker's change to a schedule stands for as long as any with that change is alive."""
    live = (yield from workers.find_live(tx)) if changed else []
    return {x for x, ticks in changed.items() if any(w.schedules.get(x) == ticks for w in live)}


def tick(
    tx: Transaction, names: Sequence[str], in_code: Mapping[str, Definition]
) -> Operation[bool]:
    """Enqueue the job of each that is still due. False if other workers left nothing to do."""
    locked = {name for (name,) in (yield _LOCK_UNLOCKED, {"names": names})}
    rows = yield from _read(names)
    missing = set(names) - {row.name for row in rows}
    due: list[tuple[_Row, Definition]] = []
    changed = {}
    for row in rows:
        definition = _load(row.stored) if row.stored else in_code.get(row.name)
        if row.name not in locked or row.paused or not definition:
            continue
        if not row.stored and row.ticks != str(definition.ticks):
            changed[row.name] = row.ticks
        elif row.next_at <= tx.now:
            due.append((row, definition))
    if due:
        yield from _enqueue_ticks(tx, due)
    abandoned = changed.keys() - (yield from _upheld(tx, changed))
    to_declare = {name: in_code[name] for name in missing | abandoned if name in in_code}
    yield from declare(tx, to_declare)
    return bool(due or to_declare)


def _enqueue_ticks(tx: Transaction, due: list[tuple[_Row, Definition]]) -> Operation[None]:
    jobs = []
    for row, (ticks, job) in due:
        latest, following = ticks.advance(row.next_at, tx.now)
        jobs.append(NewJob(job.placement._replace(run_at=latest), job.arguments))
        _set(tx, row.name, next_at=_finite(following))
    ids = yield from enqueue(tx, jobs)
    for (row, definition), job, job_id in zip(due, jobs, ids, strict=True):
        _set(tx, row.name, last_at=job.placement.run_at, last_job_id=int(job_id))
        # The worker that declared it last may have had other arguments, and have gone.
        if not row.stored and row.coded != (coded := _write(definition)):
            _set(tx, row.name, coded=coded)


# For clients


def find_all(tx: Transaction) -> Operation[list[ScheduleInfo]]:
    in_code = yield from _names_in_code(tx)
    return [_describe(row, row.name in in_code) for row in map(_Row._make, (yield _ALL_ROWS, {}))]


def find_job(tx: Transaction, name: str) -> Operation[NewJob]:
    """What a tick would enqueue."""
    return (yield from _read_one(name)).job()


def store(tx: Transaction, name: str, definition: Definition) -> Operation[None]:
    """The schedule keeps its place unless its ticks change, so setting it again does no harm."""
    cursor = _fresh_cursor(tx, name, definition.ticks)
    yield [(_ADD_OR_LOCK, cursor), (_RESTART_IF_CHANGED, cursor)]
    _set(tx, name, stored=_write(definition))
    tx.wakeups.add(Topic.SCHEDULE)


def set_paused(tx: Transaction, name: str, paused: bool) -> Operation[bool]:
    """False if it was so already."""
    tx.defer(_LOCK, {"name": name})
    row = yield from _read_one(name)
    if bool(row.paused) == paused:
        return False
    _set(tx, name, paused=int(paused))
    if not paused and row.next_at <= tx.now:
        _, following = read_ticks(row.ticks).advance(row.next_at, tx.now)
        _set(tx, name, next_at=_finite(following))
    tx.wakeups.add(Topic.SCHEDULE)
    return True


def delete(tx: Transaction, name: str) -> Operation[None]:
    tx.defer(_LOCK, {"name": name})
    row = yield from _read_one(name)
    if name not in (yield from _names_in_code(tx)):
        tx.defer(_DELETE, {"name": name})
    elif row.stored:
        _set(tx, name, stored=None)
        if row.coded:
            tx.defer(_RESTART_IF_CHANGED, _fresh_cursor(tx, name, _load(row.coded).ticks))
    else:
        raise ConfigError(
            f"the schedule {name!r} is in the code of a running worker, which would bring it "
            "back; pause it, or take it out of the code first"
        )
    tx.wakeups.add(Topic.SCHEDULE)


def _names_in_code(tx: Transaction) -> Operation[set[str]]:
    return {name for worker in (yield from workers.find_live(tx)) for name in worker.schedules}


def _describe(row: _Row, in_code: bool) -> ScheduleInfo:
    job = row.job()
    will_tick = (row.stored or in_code) and not row.paused and row.next_at < MAX_ID
    return ScheduleInfo(
        row.name,
        *read_when(row.ticks),
        task=job.placement.task,
        queue=job.placement.queue,
        arguments=json.loads(job.arguments),
        stored=bool(row.stored),
        in_code=in_code,
        paused=bool(row.paused),
        last_at=moment(row.last_at),
        last_job_id=row.last_job_id,
        next_at=moment(row.next_at) if will_tick else None,
    )


# Rows


def _read(names: Collection[str]) -> Operation[list[_Row]]:
    return list(map(_Row._make, (yield _NAMED_ROWS, {"names": names})))


def _read_one(name: str) -> Operation[_Row]:
    if not (rows := (yield from _read([name]))):
        _refuse_unknown(name, [each for each, *_ in (yield _ALL_ROWS, {})])
    return rows[0]


def _refuse_unknown(name: str, known: list[str]) -> NoReturn:
    advice = suggest(name, known) if known else "; there are no schedules"
    raise ConfigError(f"unknown schedule {brief(name)}{advice}")


def _set(tx: Transaction, name: str, **columns: Any) -> None:
    assignments = ", ".join(f"{column} = :{column}" for column in columns)
    statement = f"UPDATE actors_schedules SET {assignments} WHERE name = :name"
    tx.defer(statement, {"name": name, **columns})


def _fresh_cursor(tx: Transaction, name: str, ticks: Cron | Interval) -> dict[str, Any]:
    return {"name": name, "ticks": str(ticks), "next_at": _finite(ticks.first_after(tx.now))}


def _finite(tick: float) -> float:
    """A cron expression may have no tick left."""
    return min(tick, float(MAX_ID))


def _write(definition: Definition) -> str:
    return json.dumps({"ticks": str(definition.ticks), **write_job(definition.job)})


def _load(text: str) -> Definition:
    return Definition(read_ticks(json.loads(text)["ticks"]), _load_job(text))


def _load_job(text: str) -> NewJob:
    return read_job(json.loads(text))
