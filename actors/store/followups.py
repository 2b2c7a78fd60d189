"""Notes of work that a transaction leaves to a worker, since it would need another's locks."""

from collections.abc import Collection
from enum import StrEnum

from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_ADD = "INSERT INTO actors_followups ({names}) SELECT {names} FROM {rows}"


class Followup(StrEnum):
    COMPLETED = "completed"  # In a caller's transaction. Its parent and dependents are to hear.
    SIGNALLED = "signalled"  # In a caller's transaction. It may be waiting for that.
    TO_UNDO = "to undo"  # It is ending, and its next `on_abort` call is to run.
    TO_CANCEL = "to cancel"  # By an ancestor, while its handler's transaction had it locked.


def add(tx: Transaction, job_ids: Collection[int], kind: Followup) -> None:
    if job_ids:
        rows = Rows(len(job_ids), {"kind": kind.value}, job_id=sorted(job_ids))
        tx.defer(_ADD, {"rows": rows})
        tx.wakeups.add(Topic.TIMER)
