"""Inserting the entries of an enqueue as rows, many to a statement."""

from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from actors.model.errors import Contended
from actors.model.work import BATCH_BYTES, Placement
from actors.store.jobs import tags
from actors.store.jobs.entries import Entries
from actors.store.sql.operation import Operation, chunks
from actors.store.sql.rows import Rows
from actors.store.transaction import Deferred, Transaction

_MOST_ROWS = 5000
# SQLite takes a list as JSON, and escaping texts this long costs more than it saves.
_LONG_TEXT = 8000

_INSERT = "INSERT INTO actors_jobs ({names}) SELECT {names} FROM {rows}"
_GIVING_IDS = f"WITH given AS ({_INSERT} RETURNING id)"
_GIVING_IDS_AND_TAGS = f"{_GIVING_IDS}, tagged AS ({tags.INSERT_FOR_GIVEN_IDS})"
# In one order, so that two batches with the same keys do not deadlock.
_INSERT_KEYED = f"""
    WITH stored AS (
        {_INSERT} ORDER BY unique_key {{collate}}, task, key ON CONFLICT DO NOTHING RETURNING 1
    ) SELECT count(*) FROM stored"""

# The columns that are stored just as a placement has them.
AS_GIVEN = (
    "queue",
    "task",
    "key",
    "rank",
    "timeout",
    "fail_fast",
    "unique_key",
    "unique_for",
    "headers",
    "optional",
    "costs",
    "ordered",
    "tags",
)
_pick_as_given = itemgetter(*map(Placement._fields.index, AS_GIVEN))
_lane, _group = attrgetter("queue", "task"), attrgetter("queue", "task", "rank", "key")


def insert_new(tx: Transaction, entries: Entries) -> Operation[None]:
    size, positions = _rows_per_statement(tx, entries), entries.new
    may_collide = entries.has_unique_keys and tx.dialect.concurrent
    if may_collide and len(positions) > size:
        positions = sorted(positions, key=lambda n: entries.placements[n].unique_key or "")
    for some in chunks(positions, size):
        parameters = {"rows": _rows(tx, entries, some)}
        if may_collide:
            [(stored,)] = yield _INSERT_KEYED, parameters
            if stored < len(some):
                raise Contended("another transaction took a unique key first")
        elif len(positions) > size:
            yield _INSERT, parameters  # One at a time, so that they are not all in memory at once.
        else:
            tx.defer(_INSERT, parameters)


def insert_without_ids(
    tx: Transaction, entries: Entries, on_ids: Callable[[Sequence[Any]], None]
) -> None:
    clause = _GIVING_IDS_AND_TAGS if entries.has_tags else _GIVING_IDS
    parameters: dict[str, Any] = {"rows": _rows(tx, entries, entries.new)}
    if entries.has_tags:
        parameters |= tags.parameters_for_given_ids(entries)
    query = f"{clause} SELECT id FROM given", parameters
    tx.deferred.append(Deferred(query, on_ids, gives_ids=clause))


def _rows_per_statement(tx: Transaction, entries: Entries) -> int:
    size = max(1, min(_MOST_ROWS, BATCH_BYTES // max(map(len, entries.arguments))))
    if size < 1000 and not tx.dialect.concurrent:
        mostly_long = sum(map(len, entries.arguments)) > _LONG_TEXT * len(entries.new)
        return 1 if mostly_long else size
    return size


def _rows(tx: Transaction, entries: Entries, positions: Sequence[int]) -> Rows:
    """The rows for the entries at these positions, which this also counts."""
    constant: dict[str, Any] = {"created_at": tx.now_if_known}
    columns = {"arguments": _pick(entries.arguments, positions)}
    if entries.ids:
        columns["id"] = _pick(entries.ids, positions)
    if entries.family:
        columns["parent_id"] = _pick(entries.family.parents, positions)
        columns["root_id"] = _pick(entries.family.roots, positions)
    if entries.are_alike:
        placements = entries.placements[:1]
        constant.update(zip(AS_GIVEN, _pick_as_given(placements[0]), strict=True))
    else:
        placements = _pick(entries.placements, positions)
        by_field = list(zip(*placements, strict=True))
        columns.update(zip(AS_GIVEN, _pick_as_given(by_field), strict=True))

    ready: Sequence[Placement] = placements
    if entries.blocked or not entries.start_at_once:
        blocked, ids = entries.blocked, entries.ids
        starts = [entries.start_of(tx, n, blocked=ids[n] in blocked) for n in positions]
        states, run_ats, expiries, columns["is_delayed"] = zip(*starts, strict=True)
        columns.update(state=states, run_at=run_ats, scheduled_for=run_ats, expires_at=expiries)
        for position, state in zip(positions, states, strict=True):
            tx.count(entries.placements[position], state)
        ready = [
            entries.placements[n] for n, x in zip(positions, states, strict=True) if x == "pending"
        ]
    else:
        constant.update(state="pending", run_at=tx.now_if_known)
        if entries.are_alike:
            tx.count(placements[0], "pending", len(positions))
        else:
            for lane, jobs in Counter(map(_lane, placements)).items():
                tx.count(Placement(*lane), "pending", jobs)
    if tx.dialect.concurrent and ready:  # On SQLite, workers find new jobs by their ids.
        jobs_each = len(positions) // len(placements) if ready is placements else 1
        groups = {group: jobs * jobs_each for group, jobs in Counter(map(_group, ready)).items()}
        tx.note_new(groups, min(columns["id"]) if entries.ids else None)
    return Rows(len(positions), constant, **columns)


def _pick(column: Sequence[Any], positions: Sequence[int]) -> Sequence[Any]:
    if isinstance(positions, range):
        return column[positions.start : positions.stop]
    return [column[position] for position in positions]
