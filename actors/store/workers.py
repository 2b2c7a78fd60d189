"""Workers' leases. A worker has one, which covers all its jobs, and ends only when it is evicted.

A claim token is the worker's id and a serial number in one integer, so it never repeats and a
range of tokens is one worker's jobs.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from actors.model.limiter import Scope
from actors.model.policy import SharedPolicy
from actors.model.validation import MAX_COUNT
from actors.store.jobs.finish import put_back, record_crash
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.limits import declarations
from actors.store.limits.running import HAS_SLOT
from actors.store.schema.indexes import STOPPING
from actors.store.schema.migrate import VERSION, check_version
from actors.store.sql.operation import Operation, reads_clock_itself, repeatable, together
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_SERIAL_BITS = 36

_REGISTER = """
    INSERT INTO actors_workers (joined_at, heartbeat_at, lease, profile)
    VALUES (:now, :now, :lease, :profile) RETURNING id"""
_RENEW = """
    UPDATE actors_workers SET heartbeat_at = {now}, report = :report
    WHERE id = :id AND lease > 0 RETURNING (SELECT version FROM actors_meta), profile"""
_LOCK_LIVE = (
    "SELECT profile FROM actors_workers WHERE id = :id AND heartbeat_at + lease > :now {lock}"
)
_SET_PROFILE = "UPDATE actors_workers SET profile = :profile WHERE id = :id"
_LIVE = "SELECT id, profile, report FROM actors_workers WHERE heartbeat_at + lease > :now"
_IN_SLOTS = f"""
    SELECT token, task, count(*) FROM actors_jobs
    WHERE state = 'running' AND {HAS_SLOT} GROUP BY token, task"""
_SILENT = "SELECT id, lease FROM actors_workers WHERE heartbeat_at + lease < :now"
_EVICT = """
    UPDATE actors_workers SET lease = 0 WHERE id IN (
        SELECT id FROM actors_workers
        WHERE id = :id AND heartbeat_at + lease < :now AND lease <= :healthy_for {skip}
    ) RETURNING profile"""
_LOCK = "SELECT 1 FROM actors_workers WHERE id = :id {lock}"
_RETIRE = "DELETE FROM actors_workers WHERE id = :id"
_RUNNING = "SELECT id FROM actors_jobs WHERE state = 'running' AND token BETWEEN :low AND :high"
# The abort function has a final state too, but it is the one thing that a cancel must not stop.
_TO_STOP = f"SELECT id, token FROM actors_jobs WHERE {STOPPING} AND phase < 2"
_PENDING = """
    SELECT queue, task, CAST(sum(pending) AS bigint) FROM actors_counts
    GROUP BY queue, task HAVING sum(pending) > 0"""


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


class Rescued(NamedTuple):
    worker_name: str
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


def worker_of(token: int) -> int:
    return token >> _SERIAL_BITS


def register(
    tx: Transaction,
    lease: float,
    profile: Mapping[str, Any],
    policies: Mapping[Scope, SharedPolicy],
) -> Operation[int]:
    text = json.dumps({**profile, **declarations.as_profile(policies)})
    worker_id: int = (yield _REGISTER, {"now": tx.now, "lease": lease, "profile": text})[0][0]
    yield from declarations.bring_in_line(tx)
    return worker_id


@repeatable
@reads_clock_itself
def renew(tx: Transaction, worker_id: int, report: Mapping[str, Any]) -> Operation[Renewal]:
    """In one round trip, so that a thread that seldom gets to run holds no lock meanwhile."""
    renewal = Renewal()

    def on_rows(rows: Sequence[Any]) -> None:
        renewal.has_lease = bool(rows)
        for version, profile in rows:
            renewal.schema_version = version
            renewal.is_to_drain = json.loads(profile).get("drain", False)

    tx.defer(
        _RENEW, {"id": worker_id, "now": tx.now_if_known, "report": json.dumps(report)}, on_rows
    )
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
        for worker_id, profile, report in (yield _LIVE, {"now": tx.now})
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


def find_silent(tx: Transaction) -> Operation[dict[int, float]]:
    """The lease of each worker that has been silent for all of it."""
    return dict((yield _SILENT, {"now": tx.now}))


def rescue(tx: Transaction, worker_id: int, healthy_for: float) -> Operation[Rescued | None]:
    """Take back the jobs of a worker that was silent while the store was there to hear it.

    None if it was not silent after all, or if all of its jobs are locked.
    """
    evicted = yield _EVICT, {"id": worker_id, "now": tx.now, "healthy_for": healthy_for}
    if not evicted:
        return None
    transitions, tokens = Transitions(tx), _tokens(worker_id)
    jobs = yield from _load_running(transitions, tokens, wait=False)
    for job in jobs:
        record_crash(transitions, job)
    yield from transitions.conclude()
    # A caller's open transaction may have locked some. The row stays, so that we come back.
    if not (yield _RUNNING, {"low": tokens[0], "high": tokens[-1]}):
        tx.defer(_RETIRE, {"id": worker_id})
    elif not jobs:
        return None
    return Rescued(json.loads(evicted[0][0])["name"], len(jobs))


def undo_claim(tx: Transaction, token: int) -> Operation[None]:
    """Hand back whatever a claim took, if it took anything, after its reply was lost."""
    # The lock waits for that transaction, should the server not have ended it yet.
    tx.defer(_LOCK, {"id": worker_of(token)})
    yield from _hand_back(tx, range(token, token + 1), ())


def retire(tx: Transaction, worker_id: int, unfinished: Collection[int]) -> Operation[None]:
    """Hand back all but the `unfinished` jobs. If there are any, the lease is left to run out."""
    tx.defer(_LOCK if unfinished else _RETIRE, {"id": worker_id})
    yield from _hand_back(tx, _tokens(worker_id), unfinished)
    tx.wakeups.add(Topic.READY)


@reads_clock_itself
def find_cancelled(tx: Transaction) -> Operation[frozenset[AttemptId]]:
    """Every attempt that is to stop."""
    return frozenset(map(AttemptId._make, (yield _TO_STOP, {})))


def _tokens(worker_id: int) -> range:
    return range(first_token(worker_id), first_token(worker_id + 1))


def _load_running(
    transitions: Transitions, tokens: range, *, but: Collection[int] = (), wait: bool = True
) -> Operation[list[JobRow]]:
    rows = yield _RUNNING, {"low": tokens[0], "high": tokens[-1]}
    jobs = yield from transitions.load([each for (each,) in rows if each not in but], wait=wait)
    # One may have been finished between the two reads.
    return [job for job in jobs if (job.token or 0) in tokens]


def _hand_back(tx: Transaction, tokens: range, but: Collection[int]) -> Operation[None]:
    transitions = Transitions(tx)
    for job in (yield from _load_running(transitions, tokens, but=but)):
        put_back(transitions, job)
    yield from transitions.conclude()
