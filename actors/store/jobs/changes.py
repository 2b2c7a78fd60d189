"""Finding which of the jobs that are being watched have changed."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from actors.model.records import JobInfo, Progress
from actors.store.jobs import find
from actors.store.schema.stored_json import read_progress
from actors.store.sql.operation import Operation, chunks, reads_clock_itself
from actors.store.transaction import Transaction

_MARKS = "SELECT id, state, progress FROM actors_jobs WHERE id IN :ids"


class Mark(NamedTuple):
    """As much of a job as tells whether it has changed."""

    state: str
    progress: Progress | None


@reads_clock_itself
def since(
    tx: Transaction, seen: Mapping[int, Set[Mark | None]]
) -> Operation[dict[int, JobInfo | None]]:
    """The jobs that differ from any of the marks given for them. None for one that is gone."""
    changed: dict[int, JobInfo | None] = dict.fromkeys(seen)
    for ids in chunks(list(seen)):
        for job, state, progress in (yield _MARKS, {"ids": ids}):
            if seen[job] == {Mark(state, read_progress(progress))}:
                del changed[job]
    for ids in chunks(sorted(changed, reverse=True)):
        changed |= {info.id: info for info in (yield from find.describe(tx, ids))}
    return changed
