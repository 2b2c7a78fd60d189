"""Adding to a job's history. Every write is fenced by its attempt's token."""

import json
from collections.abc import Collection, Iterable

from actors.model.steps import Acted, Changes, StepKind, StepRow, StepState
from actors.store import followups
from actors.store.followups import Followup
from actors.store.journal import steps
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

# The lock keeps a rescuer from handing the job on before these entries are there to be read.
_STILL_HELD = """
    SELECT r.id, r.token FROM {rows}
    WHERE r.token = (SELECT j.token FROM actors_jobs j WHERE j.id = r.id {share})"""
_DELETE_SIGNALS = "DELETE FROM actors_signals WHERE id IN :ids AND unique_key IS NULL"
# These rows stay for the sake of their unique keys.
_TAKE_SIGNALS = "UPDATE actors_signals SET taken = 1, value = NULL WHERE id IN :ids"
SET_RESETS = "UPDATE actors_jobs SET resets = :resets WHERE id = :id"
COUNT_ABORTS = """
    UPDATE actors_jobs SET aborts_left = (
        SELECT count(*) FROM actors_steps
        WHERE job_id = actors_jobs.id AND kind = 'on_abort' AND state = 'done' AND blame = 0
    ) WHERE id IN :ids"""


def still_held(
    tx: Transaction, attempts: Collection[tuple[int, int]]
) -> Operation[Collection[tuple[int, int]]]:
    """Those of these jobs and tokens that match."""
    if not attempts:
        return attempts
    parameters = {"rows": Rows.of("id token", sorted(attempts))}
    fewer = yield from tx.expect(_STILL_HELD, parameters, len(attempts))
    return attempts if fewer is None else {(job, token) for job, token in fewer}


def store(tx: Transaction, changes: Iterable[tuple[int, Changes]]) -> None:
    """For jobs that are `still_held`."""
    rows: list[StepRow] = []
    taken: list[int] = []
    for job_id, each in (changes := list(changes)):
        rows += each.rows
        taken += each.signals_taken
        if each.resets:
            tx.defer(SET_RESETS, {"id": job_id, "resets": each.resets})
    steps.write(tx, rows)
    for job_id, each in changes:
        if each.forgotten:
            steps.forget(tx, job_id, each.forgotten)
    if taken:
        tx.defer(_DELETE_SIGNALS, {"ids": taken})
        tx.defer(_TAKE_SIGNALS, {"ids": taken})
    on_abort = StepKind.ON_ABORT.value
    if with_aborts := {row.job_id for row in rows if row.kind == on_abort}:
        tx.defer(COUNT_ABORTS, {"ids": with_aborts})
    for row in rows:
        if row.child_ids and _is_given_up(row):
            followups.add(tx, set(json.loads(row.child_ids)), Followup.TO_CANCEL)


def _is_given_up(call: StepRow) -> bool:
    """A cancel on which nobody has acted may yet be taken back, and a retry needs the children."""
    if call.state == StepState.CANCELLED:
        return call.acted == Acted.YES
    return call.state == StepState.FAILED and call.value is None  # It timed out.
