"""Workers' leases. A worker has one, which covers all its jobs, and ends only when it is evicted.

A claim token is the worker's id and a serial number in one integer, so a range of tokens is one
worker's jobs. `rescue.py` takes jobs back from a worker.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from actors.model.limiter import Scope
from actors.model.policy import SharedPolicy
from actors.model.validation import MAX_COUNT
from actors.store.limits import declarations
from actors.store.limits.running import HAS_SLOT
from actors.store.schema.indexes import STOPPING
from actors.store.schema.migrate import VERSION, check_version
from actors.store.sql.operation import Operation, reads_clock_itself, repeatable, together
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_SERIAL_BITS = 36
_SERIALS_PER_SECOND = 2**16  # More than any worker uses.
_IDS_TO_SKIP = 1000

_REGISTER = """
    INSERT INTO actors_workers (joined_at, heartbeat_at, lease, profile, instance)
    VALUES (:now, :now, :lease, :profile, :instance) RETURNING id"""
# Setting a sequence takes a privilege that a worker may lack.
_USE_UP_IDS = """
    WITH RECURSIVE ids(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM ids WHERE n < :count)
    INSERT INTO actors_workers (joined_at, heartbeat_at, lease, profile, instance)
    SELECT 0, 0, 0, '', :instance FROM ids"""
_UNREGISTER = "DELETE FROM actors_workers WHERE instance = :instance"
_ITS_ROW = "id = :id AND instance = :instance AND lease > 0"
_RENEW = f"UPDATE actors_workers SET heartbeat_at = {{now}}, report = :report WHERE {_ITS_ROW}"
_RENEW_WITH_NEWS = f"{_RENEW} AND coalesce(report, '') <> :report"
_STANDING = (
    f"SELECT (SELECT version FROM actors_meta), profile FROM actors_workers WHERE {_ITS_ROW}"
)
_LOCK_LIVE = "SELECT profile FROM actors_workers WHERE id = :id AND {is_alive} {lock}"
_SET_PROFILE = "UPDATE actors_workers SET profile = :profile WHERE id = :id"
_LIVE = "SELECT id, profile, report FROM actors_workers WHERE {is_alive}"
_IN_SLOTS = f"""
    SELECT token, task, count(*) FROM actors_jobs
    WHERE state = 'running' AND {HAS_SLOT} GROUP BY token, task"""
# The abort function has a final state too, but it is the one thing that a cancel must not stop.
_TO_STOP = f"SELECT id, token FROM actors_jobs WHERE {STOPPING} AND phase < 2"
_PENDING = """
    SELECT queue, task, CAST(sum(pending) AS bigint) FROM actors_counts
    GROUP BY queue, task HAVING sum(pending) > 0"""


class Identity(NamedTuple):
    id: int
    instance: str = ""
    """A random name. If the database goes back in time, the id alone could be another worker's."""


class AttemptId(NamedTuple):
    job: int
    token: int


class Waits(NamedTuple):
    """What a worker's handlers are waiting for, as its heartbeat tells other workers."""

    awaited: Mapping[int, Sequence[int]] = {}  # By the id of the waiting job.
    max_in_flight: Mapping[str, int] = {}

    def as_report(self) -> dict[str, Any]:
        if not self.awaited:
            return {}
        return {"awaited": list(self.awaited.items()), "max_in_flight": self.max_in_flight}


class LiveWorker(NamedTuple):
    id: int
    tasks: Collection[str]
    queues: Collection[str] | None
    concurrency: int
    caps: Sequence[tuple[list[str], int]]  # Its own, each over some tasks.
    aliases: Mapping[str, str]
    schedules: Mapping[str, str]
    waits: Waits
    is_draining: bool
    min_priority: int
    pressure: Mapping[str, float]
    running: Mapping[str, int] = {}
    """Its slots in use, by task. Only `find_live_with_jobs` fills this in."""

    @property
    def is_full(self) -> bool:
        return sum(self.running.values()) >= self.concurrency

    def is_at_own_cap(self, task: str) -> bool:
        caps = [(tasks, most) for tasks, most in self.caps if task in tasks]
        return any(sum(self.running.get(x, 0) for x in tasks) >= most for tasks, most in caps)

    def serves(self, queue: str, task: str) -> bool:
        return task in self.tasks and (self.queues is None or queue in self.queues)


class Unserved(NamedTuple):
    queue: str
    task: str
    jobs: int


class Renewal:
    """What a heartbeat learns from the reply to its commit."""

    has_lease = True
    is_to_drain = False
    schema_version = VERSION

    def check_schema(self) -> None:
        check_version(self.schema_version)


def first_token(worker_id: int) -> int:
    return worker_id << _SERIAL_BITS


def starting_token(worker_id: int, date: float) -> int:
    """Serial numbers start from the clock, so that no token repeats even if an id does."""
    return first_token(worker_id) + int(date * _SERIALS_PER_SECOND) % (1 << _SERIAL_BITS - 1)


def worker_of(token: int) -> int:
    return token >> _SERIAL_BITS


def register(
    tx: Transaction,
    lease: float,
    profile: Mapping[str, Any],
    policies: Mapping[Scope, SharedPolicy],
    instance: str = "",
    former_id: int = 0,
) -> Operation[int]:
    """The worker's id, which is higher than the one that it has lost, if any."""
    text = json.dumps({**profile, **declarations.as_profile(policies)})
    row = {"now": tx.now, "lease": lease, "profile": text, "instance": instance}
    if former_id:  # One at a time, or a second could take a lost id before the first skips them.
        tx.lock(["worker ids"])
    [(worker_id,)] = yield _REGISTER, row
    if worker_id <= former_id:  # The database went back in time, and lost other workers too.
        skipped = {"count": former_id - worker_id + _IDS_TO_SKIP, "instance": instance}
        yield [(_USE_UP_IDS, skipped), (_UNREGISTER, row)]
        [(worker_id,)] = yield _REGISTER, row
    yield from declarations.bring_in_line(tx)
    return int(worker_id)


@repeatable
@reads_clock_itself
def renew(
    tx: Transaction, worker: Identity, report: Mapping[str, Any], only_with_news: bool = False
) -> Operation[Renewal]:
    """In one round trip, so that a thread that seldom gets to run holds no lock meanwhile.

    With `only_with_news`, nothing is written unless the report has changed.
    """
    renewal = Renewal()

    def on_rows(rows: Sequence[Any]) -> None:
        renewal.has_lease = bool(rows)
        for version, profile in rows:
            renewal.schema_version = version
            renewal.is_to_drain = json.loads(profile).get("drain", False)

    parameters = worker._asdict() | {"now": tx.now_if_known, "report": json.dumps(report)}
    tx.defer(_RENEW_WITH_NEWS if only_with_news else _RENEW, parameters)
    tx.defer(_STANDING, parameters, on_rows)
    yield from ()
    return renewal


def ask_to_drain(tx: Transaction, worker_id: int) -> Operation[bool]:
    """False if no such worker is alive. The request is kept in the profile, and goes with it."""
    if not (rows := (yield _LOCK_LIVE, {"id": worker_id, "now": tx.now})):
        return False
    profile = json.loads(rows[0][0])
    tx.defer(_SET_PROFILE, {"id": worker_id, "profile": json.dumps(profile | {"drain": True})})
    tx.wakeups.add(Topic.DRAIN)
    return True


def find_live(tx: Transaction) -> Operation[list[LiveWorker]]:
    return [
        _live_worker(worker_id, json.loads(profile), json.loads(report or "{}"))
        for worker_id, profile, report in (yield _LIVE, {"now": tx.now_if_known})
    ]


def find_live_with_jobs(tx: Transaction) -> Operation[dict[int, LiveWorker]]:
    """By id."""
    live, running = yield from together(find_live(tx), _count_slots_in_use())
    return {each.id: each._replace(running=running[each.id]) for each in live}


def _count_slots_in_use() -> Operation[Mapping[int, Counter[str]]]:
    running: dict[int, Counter[str]] = defaultdict(Counter)
    for token, task, jobs in (yield _IN_SLOTS, {}):
        running[worker_of(token)][task] += jobs
    return running


def _live_worker(id: int, profile: Mapping[str, Any], report: Mapping[str, Any]) -> LiveWorker:
    lowest = report.get("min_priority")
    return LiveWorker(
        id,
        tasks=frozenset(profile.get("tasks", ())),
        queues=profile.get("queues"),
        concurrency=profile.get("concurrency", 0),
        caps=profile.get("caps", ()),
        aliases=profile.get("aliases", {}),
        schedules=profile.get("schedules", {}),
        waits=Waits(dict(report.get("awaited", ())), report.get("max_in_flight", {})),
        is_draining=report.get("draining", False),
        min_priority=-MAX_COUNT if lowest is None else lowest,
        pressure=report.get("pressure", {}),
    )


def find_unserved(tx: Transaction) -> Operation[list[Unserved]]:
    """The lanes with pending jobs that no live worker would take."""
    lanes = list(map(Unserved._make, (yield _PENDING, {})))
    live = (yield from find_live(tx)) if lanes else []
    return [lane for lane in lanes if not any(each.serves(lane.queue, lane.task) for each in live)]


@reads_clock_itself
def find_cancelled(tx: Transaction) -> Operation[frozenset[AttemptId]]:
    """Every attempt that is to stop."""
    return frozenset(map(AttemptId._make, (yield _TO_STOP, {})))
