"""Jobs whose arguments a worker does not know yet, since their producer was deployed first.

Such a job goes back to its queue, with no attempt spent, in the hope of a newer worker. If none has
taken it after some minutes, the argument was removed or mistyped, and the job is dead.
"""

from collections.abc import Sequence

from actors.model.states import State
from actors.model.work import Outcome
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.sql.operation import Operation

PATIENCE = 600.0
_SHORTEST_DELAY, _LONGEST_DELAY = 1.0, 10.0

# Anything else that puts the job back gives it another `run_at`, and so ends the wait.
WAITS = "unfit_until = run_at"
_SINCE = f"SELECT id, unfit_since FROM actors_jobs WHERE id IN :ids AND {WAITS}"
_NOTE = """
    UPDATE actors_jobs SET unfit_since = :since, unfit_until = :until, unfit_because = :because
    WHERE id = :id"""


def wait_or_give_up(
    transitions: Transitions, refused: Sequence[tuple[JobRow, Outcome]]
) -> Operation[None]:
    tx = transitions.tx
    first_refused = dict((yield _SINCE, {"ids": [job.id for job, _ in refused]}))
    for job, outcome in refused:
        assert outcome.failure
        since = min(first_refused.get(job.id, tx.now), tx.now)
        if (waited := tx.now - since) < PATIENCE:
            transitions.requeue(job, min(max(waited / 4, _SHORTEST_DELAY), _LONGEST_DELAY))
            note = {"since": since, "until": job.run_at, "because": outcome.failure.message}
            tx.defer(_NOTE, {"id": job.id, **note})
        else:
            job.failures += 1
            transitions.add_error(job, outcome.failure)
            transitions.fail(job, State.DEAD)
            tx.defer(_NOTE, {"id": job.id, "since": None, "until": None, "because": None})
