"""One sentence on what a job waits for."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from actors.model import history
from actors.model.limiter import HoldReason
from actors.model.records import moment
from actors.model.snapshot import Hold
from actors.model.states import Phase, State
from actors.model.steps import StepKind, StepState, shown_name, signals_of
from actors.store.claim.by_id import Unfinished, group_of
from actors.store.explain.holds import Inspector, of_trial
from actors.store.jobs import newer_code
from actors.store.jobs.crashes import TRIAL_CRASHES
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.store.workers import worker_of

_MOST_NAMED = 3

_JOB = f"""
    SELECT id, state, queue, task, rank, key, crashes, token, phase, verdict, failures, run_at,
        started_at, finished_at, company, children_left,
        CASE WHEN state IN ('dead', 'cancelled') THEN errors END,
        CASE WHEN {newer_code.WAITS} THEN unfit_because END
    FROM actors_jobs WHERE id = :id"""
_REPORT_IF_LIVE = "SELECT report FROM actors_workers WHERE id = :id AND {is_alive}"
_DEPENDENCIES = """
    SELECT needs, (SELECT state FROM actors_jobs WHERE id = needs)
    FROM actors_edges INDEXED BY actors_edges_open WHERE job_id = :id AND met = 0 ORDER BY needs"""
_CHILDREN = f"""
    SELECT id, state FROM actors_jobs INDEXED BY actors_children
    WHERE parent_id = :id AND finished_at IS NULL ORDER BY {{place}} LIMIT {_MOST_NAMED}"""
_WAITS = """
    SELECT kind, name, due_at FROM actors_steps
    WHERE job_id = :id AND state = :state ORDER BY ordinal"""
_HOLDUP = "SELECT kind, name FROM actors_steps WHERE job_id = :id AND holds_up = :token"


class _Job(NamedTuple):
    id: int
    state: str
    queue: str
    task: str
    rank: int
    key: str
    crashes: int
    token: int | None
    phase: int
    final_state: str | None
    failures: int
    run_at: float
    started_at: float | None
    finished_at: float | None
    company: int | None
    children_left: int | None
    errors: str | None
    unfit_because: str | None


def why(tx: Transaction, job_id: int) -> Operation[str | None]:
    """None if there is no such job."""
    if not (rows := (yield _JOB, {"id": job_id})):
        return None
    job = _Job._make(rows[0])
    if job.finished_at is not None:
        cause = history.cause_of_end(job.errors) if job.errors else None
        ended = f"It waits for nothing: it is {job.state}, since {_when(tx, job.finished_at)}"
        return f"{ended}, by {cause.type}." if cause else f"{ended}."
    explain = {
        State.SCHEDULED: _scheduled,
        State.BLOCKED: _blocked,
        State.PENDING: _pending,
        State.RUNNING: _running,
        State.WAITING: _waiting,
    }[State(job.state)]
    return (yield from explain(tx, job)) + "."


def _when(tx: Transaction, instant: float | datetime) -> str:
    at = instant if isinstance(instant, datetime) else moment(instant)
    seconds = at.timestamp() - tx.now
    length, unit = next(
        (abs(seconds) / size, unit)
        for size, unit in ((86400, "days"), (3600, "h"), (60, "min"), (1, "s"))
        if abs(seconds) >= 2 * size or size == 1
    )
    span = f"{length:.1f} {unit}" if length < 10 else f"{length:.0f} {unit}"
    return f"{at:%Y-%m-%d %H:%M:%S} UTC ({f'in {span}' if seconds > 0 else f'{span} ago'})"


def _list_jobs(jobs: Sequence[tuple[int, str | None]], count: int) -> str:
    named = ", ".join(f"job {job} ({state or 'gone'})" for job, state in jobs[:_MOST_NAMED])
    return f"{named} and {count - _MOST_NAMED} more" if count > _MOST_NAMED else named


def _scheduled(tx: Transaction, job: _Job) -> Operation[str]:
    if job.run_at <= tx.now:
        return (yield from _pending(tx, job))
    if job.unfit_because:
        when = _when(tx, job.run_at)
        return f"It waits for a newer worker, since {job.unfit_because}; the next try is at {when}"
    if job.failures:
        return f"It is in backoff, and its retry is due at {_when(tx, job.run_at)}"
    return f"It is {'snoozing' if job.started_at else 'delayed'} until {_when(tx, job.run_at)}"


def _blocked(tx: Transaction, job: _Job) -> Operation[str]:
    needs = yield _DEPENDENCIES, {"id": job.id}
    what = "dependency" if len(needs) == 1 else "dependencies"
    return f"It waits for its {what}: {_list_jobs(needs, len(needs))}"


def _running(tx: Transaction, job: _Job) -> Operation[str]:
    worker = worker_of(job.token or 0)
    if not (live := (yield _REPORT_IF_LIVE, {"id": worker, "now": tx.now})):
        return f"It waits for a live worker to rescue it from worker {worker}, which is silent"
    if any(each[0] == job.id for each in json.loads(live[0][0] or "{}").get("timed_out", ())):
        return (
            f"It has timed out, but its thread on worker {worker} is stuck in a call that cannot "
            "be interrupted, and it keeps its place under its cap or ordered key until that ends"
        )
    running = f"It is running on worker {worker}, since {_when(tx, job.started_at or tx.now)}"
    is_stopping = job.final_state and job.phase != Phase.ABORT
    if is_stopping:
        return f"{running}, and has been told to stop"
    for kind, name in (yield _HOLDUP, {"id": job.id, "token": job.token}):
        return (
            f"{running}, and replays its history: it waits for a branch that is at work to reach, "
            f"or to cancel, the {kind} {shown_name(kind, name)!r}, as on an earlier run"
        )
    if waits := (yield from _list_waits(tx, job, StepState.OPEN)):
        return (
            f"{running}, and waits in memory for {waits}, since a branch is at work, "
            "a timeout scope is open, or it would be costly to replay"
        )
    return running


def _waiting(tx: Transaction, job: _Job) -> Operation[str]:
    if not job.final_state and (waits := (yield from _list_waits(tx, job, StepState.AWAITED))):
        return f"It waits for {waits}"
    listed = _list_jobs((yield _CHILDREN, {"id": job.id}), job.children_left or 0)
    if job.final_state:
        rest = f"its children have ended: {listed}" if listed else "its on_abort calls have run"
        return f"It will be {job.final_state} once {rest}"
    return f"It waits for its {'child' if job.children_left == 1 else 'children'}: {listed}"


def _list_waits(tx: Transaction, job: _Job, state: StepState) -> Operation[str]:
    about = {"id": job.id, "state": state.value}
    waits, children = yield [(_WAITS, about), (_CHILDREN, about)]
    parts = []
    for kind, name, due_at in waits[:_MOST_NAMED]:
        until = f" until {_when(tx, due_at)}" if due_at else ""
        if kind == StepKind.RECEIVE:
            parts.append(f"the signal {' or '.join(map(repr, signals_of(name)))}{until}")
        elif kind == StepKind.SLEEP:
            parts.append(f"the end of its sleep {name!r}, which lasts{until}")
        elif kind == StepKind.STEP:
            parts.append(f"the next try of its step {name!r}, which backs off{until}")
        else:
            listed = _list_jobs(children, job.children_left or 0)
            parts.append(f"the children of its call {name!r}{until}: {listed}")
    return ", or for ".join(parts)


def _pending(tx: Transaction, job: _Job) -> Operation[str]:
    inspector = yield from Inspector.read(tx)
    group = group_of(Unfinished._make((*job[:8], None)), inspector.outlook)
    holds = (yield from inspector.of_limiters(tx, [group.lane], [group]))[1][group]
    if job.crashes >= TRIAL_CRASHES and job.company is not None and not holds:
        holds = [of_trial(job.queue, job.task, job.company)]
    of_workers = inspector.of_workers(job.queue, job.task, [job.rank], is_open=not holds)
    # What will last the longest comes first, so that "until" is true.
    lasting = HoldReason.PAUSE, HoldReason.TOO_COSTLY, HoldReason.ORDER
    holds.sort(key=lambda x: (x.reason in lasting, x.until.timestamp() if x.until else 0.0))
    clauses = [_clause(tx, job, hold) for hold in (*holds[-1:], of_workers) if hold]
    if not clauses:
        return "It is ready, and starts as soon as the jobs ahead of it have"
    return f"It {', and '.join(clauses)}"


def _clause(tx: Transaction, job: _Job, hold: Hold) -> str:
    parts = {"limit": hold.limit, "queue": hold.queue, "task": hold.task, "key": hold.key}
    scope = ", ".join(f"{name} {part!r}" for name, part in parts.items() if part)
    until = f" until {_when(tx, hold.until)}" if hold.until else ""
    match hold.reason:
        case HoldReason.NO_WORKER:
            return f"waits for a worker for {scope}: {hold.detail}"
        case HoldReason.SLOTS:
            return f"waits for a free slot: {hold.detail}"
        case HoldReason.PRESSURE:
            return f"is held by pressure: {hold.detail}"
        case HoldReason.PAUSE:
            return f"is held by the pause of {scope}, until that is resumed"
        case HoldReason.ORDER:
            ending = ", until that is replayed or purged" if hold.job_state is State.DEAD else ""
            return f"is {hold.detail}, for key {job.key!r}{ending}"
        case HoldReason.SUSPECT:
            return f"has been in {job.crashes} crashes, so it is {hold.detail}"
        case HoldReason.BATCH:
            return f"waits for its batch to fill, at most{until}"
    return f"is held by {scope} ({hold.detail}){until and f', at least{until}'}"
