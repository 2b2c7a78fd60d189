"""One batch of a bulk cancel, with the jobs whose end it could only ask for."""

from collections.abc import Sequence

from actors.store.jobs import cancel_and_replay
from actors.store.sql.dialects import Operation
from actors.store.transaction import Transaction

_STOPPING = """
    SELECT id FROM actors_jobs
    WHERE id IN :ids AND verdict = 'cancelled' AND state <> 'cancelled' ORDER BY id"""


def cancel_batch(
    tx: Transaction, ids: Sequence[int], state: str | None
) -> Operation[tuple[int, list[int]]]:
    """How many of these jobs the cancel reached, and which of those are not `cancelled` yet."""
    reached = yield from cancel_and_replay.cancel_listed(tx, ids, state)
    return reached, [job for (job,) in (yield _STOPPING, {"ids": ids})]
