"""Running a job's `on_abort` calls, newest first and one at a time, before it reaches its end."""

import json

from actors.model.errors import ConfigError
from actors.model.history import Failure
from actors.model.states import State
from actors.model.steps import Blame, StepRow
from actors.store.jobs.children import enqueue_children
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.journal import changes, steps
from actors.store.schema.stored_json import read_job
from actors.store.sql.operation import Operation

_LEFT = f"""
    {steps.SELECT} WHERE job_id = :id AND kind = 'on_abort' AND state = 'done' AND blame = 0
    ORDER BY ordinal DESC"""


def run_next(transitions: Transitions, job: JobRow) -> Operation[None]:
    """Each is a child, whose end brings the job back here."""
    tx = transitions.tx
    if job.state != State.WAITING or not job.final_state or job.children_left:
        return
    left = list(map(StepRow._make, (yield _LEFT + " LIMIT 2", {"id": job.id})))
    for row in left[:1]:
        steps.blame(tx, job.id, {row.key: Blame.ACTED_ON})
        tx.defer(changes.COUNT_ABORTS, {"ids": [job.id]})
        try:
            call = read_job(json.loads(row.value or ""))
            [[child]] = yield from enqueue_children(transitions, [(job, [call])])
        except ConfigError as error:  # Raised before anything is written.
            transitions.add_error(job, Failure("ConfigError", f"{row.label}: {error}"))
            transitions.touch(job)
        else:
            steps.update(tx, job.id, row.key, child_ids=json.dumps([int(child)]))
    job.aborts_left = len(left[1:])
    if not job.children_left:
        transitions.carry_out_end(job)
