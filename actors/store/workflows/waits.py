"""How a workflow's waits end, and how its job is suspended and resumed.

Whoever suspends a job, signals it or fires its timer first locks its row, and only then looks at
its waits. So the last of them to commit sees what the others did, and no job is left asleep.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from actors.model.records import EventKind
from actors.model.states import State
from actors.model.steps import Step, StepKey, StepKind, StepState, signals_of
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic
from actors.store.workflows import steps

_BATCH = 2000

_OLDEST_UNREAD = """
    SELECT id, name, sent_at, value FROM actors_signals INDEXED BY actors_signals_by_name
    WHERE job_id = :job_id AND name = :name AND taken = 0 ORDER BY id LIMIT 1"""
# The row stays for the sake of its unique key.
_TAKE = "UPDATE actors_signals SET taken = 1, value = NULL WHERE id IN :ids"
_DUE = """
    SELECT job_id FROM actors_steps INDEXED BY actors_steps_due
    WHERE state = 'awaited' AND due_at <= :now ORDER BY due_at LIMIT :limit"""


class _Signal(NamedTuple):
    id: int
    name: str
    sent_at: float
    value: str


class Ended(NamedTuple):
    """A wait that is over, though that is not yet recorded."""

    step: Step
    since: float
    signal_id: int | None = None


def find_ended(tx: Transaction, waits: Sequence[Step]) -> Operation[list[Ended]]:
    """Those of these sleeps and receives that have their signal, or whose time has come."""
    wanted = [
        (wait, name)
        for wait in waits
        if wait.kind == StepKind.RECEIVE
        for name in signals_of(wait.name)
    ]
    queries = [(_OLDEST_UNREAD, {"job_id": wait.job_id, "name": name}) for wait, name in wanted]
    offers: dict[Step, list[_Signal]] = {wait: [] for wait in waits}
    for (wait, _), rows in zip(wanted, (yield queries) if queries else (), strict=True):
        offers[wait] += map(_Signal._make, rows)

    ended = []
    for wait, signals in offers.items():
        due_at = math.inf if wait.due_at is None else wait.due_at
        done = wait._replace(state=StepState.DONE.value, ended_at=tx.now)
        # A signal that came after the timeout is too late, even if no worker saw that pass.
        if in_time := [each for each in signals if each.sent_at <= due_at]:
            signal = min(in_time)
            done = done._replace(signal=signal.name, value=signal.value)
            ended.append(Ended(done, signal.sent_at, signal.id))
        elif due_at <= tx.now:
            ended.append(Ended(done, due_at))
    return ended


def record(tx: Transaction, ended: Collection[Ended]) -> None:
    steps.write(tx, [each.step for each in ended])
    if taken := [each.signal_id for each in ended if each.signal_id]:
        tx.defer(_TAKE, {"ids": taken})


def suspend(
    transitions: Transitions, jobs: Sequence[tuple[JobRow, Iterable[StepKey]]]
) -> Operation[None]:
    """Have running jobs wait for these steps. One that ended meanwhile resumes its job at once."""
    tx = transitions.tx
    for job, keys in jobs:
        job.crashes = 0  # It has run this far, and may live through many more workers.
        transitions.move(job, State.WAITING)
        steps.set_state(tx, job.id, keys, StepState.AWAITED)
        tx.record(EventKind.WAITING, job.id, job)
    awaited = yield from steps.read_awaited([job.id for job, _ in jobs])
    if any(step.due_at is not None for step in awaited):
        tx.wakeups.add(Topic.TIMER)
    yield from resume_ready(transitions, [job for job, _ in jobs], awaited)


def resume_ready(
    transitions: Transitions, jobs: Iterable[JobRow], awaited: Sequence[Step]
) -> Operation[None]:
    """Resume those of these locked jobs of which a wait is over."""
    suspended = {job.id: job for job in jobs if job.is_suspended}
    awaited = [step for step in awaited if step.job_id in suspended]
    ended = yield from find_ended(transitions.tx, awaited)
    # Only each job's first is recorded, so that it also wins a race in the handler.
    latest_first = sorted(ended, key=attrgetter("since"), reverse=True)
    first = {each.step.job_id: each for each in latest_first}
    record(transitions.tx, first.values())
    for job_id in sorted({*first, *(step.job_id for step in awaited if step.children_left == 0)}):
        transitions.resume(suspended[job_id])


def resume_due(tx: Transaction) -> Operation[bool]:
    due = sorted({each for (each,) in (yield _DUE, {"now": tx.now, "limit": _BATCH})})
    transitions = Transitions(tx)
    jobs = yield from transitions.load(due, roots_locked=True)
    # A job that is being cancelled needs no timer, and would otherwise be found again and again.
    steps.stop_awaiting(tx, set(due) - {job.id for job in jobs if job.is_suspended})
    yield from resume_ready(transitions, jobs, (yield from steps.read_awaited(due)))
    yield from transitions.conclude()
    return bool(due)
