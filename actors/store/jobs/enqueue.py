"""Storing new jobs: one path for single calls, batches, children and schedules.

Each job of a batch is an entry, known by its position. `enqueue` gives each an id, settles unique
keys (`unique_keys.py`), checks dependencies (`dependencies.py`) and `max_pending`, and inserts
the entries that are left (`insert.py`). Nothing is written until all the checks have passed.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from actors.model.errors import QueueFull
from actors.model.records import EventKind
from actors.model.work import BATCH_BYTES, DuplicateId, NewIds, NewJob, Placement
from actors.store.jobs import dependencies, insert, tags, unique_keys
from actors.store.jobs.entries import Entries, Family
from actors.store.jobs.ids import reserve_ids
from actors.store.schema.migrate import OTHER_VERSION, check_version
from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.transaction import Transaction

# Past this, a second round trip is cheaper than having every id sent back and kept.
_MOST_IN_ONE_TRIP = 200

_CLOCK = "SELECT {clock}"
_BACKLOG = """
    SELECT queue, sum(scheduled + blocked + pending) FROM actors_counts
    WHERE queue IN :queues GROUP BY queue"""


@reads_clock_itself
def enqueue(
    tx: Transaction,
    jobs: Sequence[NewJob],
    max_pending: Mapping[str, int] | None = None,
    family: Family | None = None,
) -> Operation[NewIds]:
    """Store the jobs and return their ids in order, a `DuplicateId` for each that made no row.

    Without a `family`, the list may be filled in only by the reply to the commit.
    """
    entries = Entries(jobs, family)
    if tx.pipelined and not max_pending and _needs_nothing_read(entries):
        return (yield from _enqueue_in_one_trip(tx, entries))

    entries.ids = yield from reserve_ids(tx, len(jobs))
    if entries.has_unique_keys:
        yield from unique_keys.resolve(tx, entries)
    if entries.has_needs or entries.successions:
        entries.blocked = yield from dependencies.link(tx, entries)
    if max_pending:
        yield from _check_room(tx, max_pending, entries.arrivals())
    unique_keys.write_replacements(tx, entries)
    yield from insert.insert_new(tx, entries)
    if entries.has_unique_keys:
        yield from unique_keys.check_none_completed(tx, entries)
    if entries.has_tags or entries.replaced:
        yield from tags.write(tx, entries)

    ids = NewIds(entries.ids)
    if entries.duplicates and tx.dialect.concurrent:  # Their transactions may have begun later.
        tx.defer(_CLOCK, {}, lambda rows: setattr(ids, "created_by", rows[0][0]))
    else:
        ids.created_by = tx.now
    for position in entries.duplicates:
        ids[position] = DuplicateId(ids[position])
    _record_events(tx, ids, entries.placements)
    return ids


def _needs_nothing_read(entries: Entries) -> bool:
    if entries.family or entries.has_unique_keys or entries.has_needs or not entries.start_at_once:
        return False
    return len(entries.new) <= _MOST_IN_ONE_TRIP and sum(map(len, entries.arguments)) <= BATCH_BYTES


def _enqueue_in_one_trip(tx: Transaction, entries: Entries) -> Operation[NewIds]:
    """The server gives the ids and the time, so nothing has to be asked first."""
    ids = NewIds()

    def on_ids(rows: Sequence[Any]) -> None:
        ids.extend(sorted(each for (each,) in rows))
        ids.created_by = tx.now
        _record_events(tx, ids, entries.placements)

    for (version,) in (yield from tx.expect(OTHER_VERSION, {}, 0)) or ():
        check_version(version)
    insert.insert_without_ids(tx, entries, on_ids)
    return ids


def _record_events(tx: Transaction, ids: list[int], placements: Sequence[Placement]) -> None:
    if EventKind.ENQUEUED in tx.wanted_events:
        for job_id, placement in zip(ids, placements, strict=True):
            is_duplicate = isinstance(job_id, DuplicateId)
            tx.record(EventKind.ENQUEUED, int(job_id), placement, duplicate=is_duplicate)


def _check_room(
    tx: Transaction, max_pending: Mapping[str, int], arrivals: list[Placement]
) -> Operation[None]:
    wanted = Counter(each.queue for each in arrivals if max_pending.get(each.queue))
    if not wanted:
        return
    if not tx.of_caller:
        tx.lock(f"backlog {queue}" for queue in wanted)
    tx.write_counts()
    backlog = dict((yield _BACKLOG, {"queues": wanted}))
    for queue, jobs in wanted.items():
        if (waiting := backlog.get(queue, 0)) + jobs > max_pending[queue]:
            raise QueueFull(
                f"queue {queue!r} has {waiting} jobs waiting, and {jobs} more "
                f"would pass its max_pending of {max_pending[queue]}"
            )
