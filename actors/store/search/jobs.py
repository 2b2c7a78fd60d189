"""The jobs that match a filter, whole."""

from actors.model.records import JobInfo
from actors.store.jobs.find import INFO_SIZE, describe, read_infos, split_by_size
from actors.store.search.filter import Filter
from actors.store.search.ids import find_ids
from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.transaction import Transaction


@reads_clock_itself
def find(tx: Transaction, match: Filter, limit: int, before: int) -> Operation[list[JobInfo]]:
    return (yield from describe(tx, (yield from find_ids(tx, match, limit, before))))


@reads_clock_itself
def find_page(
    tx: Transaction, match: Filter, limit: int, before: int
) -> Operation[tuple[list[JobInfo], bool]]:
    """`find`, stopping short where the jobs are large. Also says whether there may be more."""
    if not (ids := (yield from find_ids(tx, match, limit, before))):
        return [], False
    infos = yield from read_infos(next((yield from split_by_size(ids, INFO_SIZE))))
    return infos, len(infos) < len(ids) or len(ids) == limit
