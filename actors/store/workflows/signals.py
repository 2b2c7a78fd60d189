"""Sending signals to jobs."""

from collections.abc import Sequence
from typing import NamedTuple

from actors.model.states import FINISHED
from actors.store import followups
from actors.store.followups import Followup
from actors.store.jobs import dependencies
from actors.store.jobs.transitions import Transitions
from actors.store.journal import steps
from actors.store.sql.operation import Operation, reads_clock_itself, together
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction
from actors.store.workflows import waits

_INSERT = """
    INSERT INTO actors_signals (stored_at, {names}) SELECT :now, {names} FROM {rows} WHERE true
    ON CONFLICT DO NOTHING RETURNING job_id, unique_key"""


class Signal(NamedTuple):
    job_id: int
    name: str
    unique_key: str | None
    value: str  # As JSON.


@reads_clock_itself
def send(tx: Transaction, signals: Sequence[Signal]) -> Operation[list[bool | None]]:
    """For each signal, whether it was stored, or None if there is no such job."""
    ids = {each.job_id for each in signals}
    sent = None
    # A key may have to wait for a caller's transaction that has sent it, so no job is locked yet.
    if tx.dialect.concurrent and (tx.of_caller or any(each.unique_key for each in signals)):
        states = yield from dependencies.states_of(ids, lock=False)
        sent = yield from _store(tx, signals, states)
        if tx.of_caller:  # It may keep its locks for long, so a worker resumes the job afterwards.
            followups.add(tx, ids if any(sent) else (), Followup.SIGNALLED)
            return sent

    transitions = Transitions(tx)
    # Resuming a job changes nothing in its tree, so its root need not be locked.
    load = transitions.load(sorted(ids), roots_locked=True)
    jobs, awaited = yield from together(load, steps.read_awaited(ids))
    if sent is None:
        sent = yield from _store(tx, signals, {job.id: job.state for job in jobs})
    yield from waits.resume_ready(transitions, jobs, awaited)
    waits.tell_running(tx, jobs)
    yield from transitions.conclude()
    return sent


def _store(
    tx: Transaction, signals: Sequence[Signal], states: dict[int, str]
) -> Operation[list[bool | None]]:
    unfinished = {job for job, state in states.items() if state not in FINISHED}
    new_keys: set[tuple[int, str | None]] = set()
    if wanted := [each for each in signals if each.job_id in unfinished]:
        parameters = {"rows": Rows.of("job_id name unique_key value", wanted), "now": tx.now}
        if any(each.unique_key for each in wanted):
            new_keys = {(job, key) for job, key in (yield _INSERT, parameters)}
        else:
            tx.defer(_INSERT, parameters)

    sent: list[bool | None] = []
    for job, _, unique_key, _ in signals:
        is_new = unique_key is None or (job, unique_key) in new_keys
        sent.append(job in unfinished and is_new if job in states else None)
        new_keys.discard((job, unique_key))
    return sent
