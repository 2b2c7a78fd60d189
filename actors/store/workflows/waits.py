"""When a workflow's waits are over, and how its job is suspended and resumed.

Whoever suspends a job, signals it or fires its timer first locks its row, and only then looks at
its waits. So the last of them to commit sees what the others did, and no job is left asleep.
Nothing here records a wait's end. The job's next run does, once it has given that to the handler.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from actors.model.records import EventKind
from actors.model.states import State
from actors.model.steps import StepKey, StepKind, StepRow, StepState, signals_of
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.journal import steps
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_BATCH = 2000

_OLDEST_UNREAD = """
    SELECT id, name, stored_at, value FROM actors_signals INDEXED BY actors_signals_by_name
    WHERE job_id = :job_id AND name = :name AND taken = 0 ORDER BY id LIMIT 1"""
_DUE = """
    SELECT job_id FROM actors_steps INDEXED BY actors_steps_due
    WHERE state = 'awaited' AND due_at <= :now ORDER BY due_at LIMIT :limit"""


class _Signal(NamedTuple):
    id: int
    name: str
    sent_at: float
    value: str


class Over(NamedTuple):
    """A wait that is over, as it is to be recorded."""

    row: StepRow
    since: float
    signal_id: int | None = None


def find_over(tx: Transaction, waits: Sequence[StepRow]) -> Operation[list[Over]]:
    """Those of these that have their signal, whose children have ended, or whose time has come."""
    wanted = [
        (number, {"job_id": wait.job_id, "name": name})
        for number, wait in enumerate(waits)
        if wait.kind == StepKind.RECEIVE
        for name in signals_of(wait.name)
    ]
    replies = (yield [(_OLDEST_UNREAD, each) for _, each in wanted]) if wanted else ()
    offers: dict[int, list[_Signal]] = {}
    for (number, _), rows in zip(wanted, replies, strict=True):
        offers.setdefault(number, []).extend(map(_Signal._make, rows))
    found = (_as_over(wait, offers.get(n, []), tx.now) for n, wait in enumerate(waits))
    return [each for each in found if each]


def _as_over(wait: StepRow, signals: list[_Signal], now: float) -> Over | None:
    # What came after the timeout is too late, even if no worker saw that pass.
    due_at = math.inf if wait.due_at is None else wait.due_at
    if in_time := [each for each in signals if each.sent_at <= due_at]:
        signal = min(in_time)
        row = _ended(wait, StepState.DONE, now)._replace(signal=signal.name, value=signal.value)
        return Over(row, signal.sent_at, signal.id)
    if wait.children_left == 0 and (since := wait.children_ended_at or 0.0) <= due_at:
        return Over(_ended(wait, StepState.DONE, now), since)
    if due_at > now:
        return None
    has_timed_out = wait.kind in (StepKind.RECEIVE, StepKind.CALL)
    return Over(_ended(wait, StepState.FAILED if has_timed_out else StepState.DONE, now), due_at)


def _ended(wait: StepRow, state: StepState, now: float) -> StepRow:
    return wait._replace(state=state.value, ended_at=now)


def suspend(
    transitions: Transitions, jobs: Sequence[tuple[JobRow, Sequence[StepKey]]]
) -> Operation[None]:
    """Have running jobs wait for these entries. One that is over resumes its job at once."""
    tx = transitions.tx
    for job, _ in jobs:
        job.crashes = 0  # It has run this far, and may live through many more workers.
        transitions.move(job, State.WAITING)
        tx.record(EventKind.WAITING, job.id, job)
    steps.start_awaiting(tx, [(job.id, key) for job, keys in jobs for key in keys])
    awaited = yield from steps.read_awaited([job.id for job, _ in jobs])
    if any(row.due_at is not None for row in awaited):
        tx.wakeups.add(Topic.TIMER)
    stored = Counter(row.job_id for row in awaited)
    for job, keys in jobs:
        if stored[job.id] < len(keys):  # A failover has lost some, so a run must begin them again.
            transitions.resume(job)
    yield from resume_ready(transitions, [job for job, _ in jobs], awaited)


def resume_ready(
    transitions: Transitions, jobs: Iterable[JobRow], awaited: Sequence[StepRow]
) -> Operation[None]:
    """Resume those of these locked jobs of which a wait is over."""
    suspended = {job.id: job for job in jobs if job.is_suspended}
    over = yield from find_over(transitions.tx, [x for x in awaited if x.job_id in suspended])
    for job_id in sorted({each.row.job_id for each in over}):
        transitions.resume(suspended[job_id])


def tell_running(tx: Transaction, signalled: Iterable[JobRow]) -> None:
    """A job that waits in memory has to look for its signal itself."""
    if any(job.state == State.RUNNING for job in signalled):
        tx.wakeups.add(Topic.SIGNAL)


def resume_due(tx: Transaction) -> Operation[bool]:
    due = sorted({each for (each,) in (yield _DUE, {"now": tx.now, "limit": _BATCH})})
    transitions = Transitions(tx)
    jobs = yield from transitions.load(due, roots_locked=True)
    # A job that is being cancelled needs no timer, and would otherwise be found again and again.
    steps.stop_awaiting(tx, set(due) - {job.id for job in jobs if job.is_suspended})
    yield from resume_ready(transitions, jobs, (yield from steps.read_awaited(due)))
    yield from transitions.conclude()
    return bool(due)
