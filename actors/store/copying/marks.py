"""The marks that a copy leaves on its two databases, and the rules for making and lifting them.

Both marks carry the copy's id, by which a copy that was killed knows its target again.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from actors.model.errors import CopyRefused, StoreLost
from actors.store import workers
from actors.store.copying import ids, triggers
from actors.store.copying.tables import copied_tables
from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.transaction import STATES, Transaction

SOURCE, TARGET = "source", "target"

_READ = "SELECT id, other, place, finished FROM actors_copies WHERE side = :side"
_ADD = "INSERT INTO actors_copies (side, id, other) VALUES (:side, :id, :other)"
_DELETE = "DELETE FROM actors_copies WHERE side = :side"
_ADVANCE = "UPDATE actors_copies SET place = :place WHERE side = :side"
_FINISH = "UPDATE actors_copies SET finished = 1 WHERE side = :side"
_ANY_JOB = "SELECT id FROM actors_jobs ORDER BY id LIMIT 1"
# Their leases have run out. This says so on any clock, and has their jobs rescued at once.
_EVICT_WORKERS = "UPDATE actors_workers SET lease = 0"
# These rows were for connections to the source.
_TAKE_SHARDS = (
    f"DELETE FROM actors_counts WHERE writer <> 0 RETURNING queue, task, {', '.join(STATES)}"
)


class Place(NamedTuple):
    """How far a copy has come: the key of the last row stored, and its number in its table."""

    table: str
    key: list[Any]
    rows: int


class Mark(NamedTuple):
    id: str
    other: str
    """Where the other database is, with no password."""
    place: Place | None = None
    finished: bool = False


def is_refusal(error: Exception) -> bool:
    """Whether a trigger's error is one of the two messages below."""
    return "`actors copy" in str(error)


def _moved_to(target: str) -> str:
    return (
        f"its jobs were moved to {target} by `actors copy`, so use that database; "
        "to go back to this one, run `actors copy FROM TO --undo`"
    )


def _unfinished_from(source: str) -> str:
    return (
        f"it holds an unfinished copy of {source}; run the same `actors copy` again "
        "to finish it, or add --undo to give it up"
    )


@reads_clock_itself
def read(tx: Transaction, side: str) -> Operation[Mark | None]:
    if not (rows := (yield _READ, {"side": side})):
        return None
    [(copy_id, other, place, finished)] = rows
    return Mark(copy_id, other, Place(*json.loads(place)) if place else None, bool(finished))


def _read_locked(tx: Transaction, side: str) -> Operation[Mark | None]:
    tx.lock(["copy"])
    return read(tx, side)


@reads_clock_itself
def check_usable(tx: Transaction, location: str) -> Operation[None]:
    mark = yield from read(tx, TARGET)
    if mark and not mark.finished:
        raise StoreLost(f"{location}: {_unfinished_from(mark.other)}")


def despite_marks(tx: Transaction, upgrade: Operation[None]) -> Operation[None]:
    """Upgrade a database that a copy may have closed to writes, and close its new tables too."""
    source, target = (yield from read(tx, SOURCE)), (yield from read(tx, TARGET))
    refusal = source and _moved_to(source.other)
    if target and not target.finished:
        refusal = _unfinished_from(target.other)
    if refusal:
        yield from triggers.allow_writes(tx)
    yield from upgrade
    if refusal:
        yield from triggers.refuse_writes(tx, refusal)


def _check_no_workers(tx: Transaction, location: str) -> Operation[None]:
    if live := sorted(worker.id for worker in (yield from workers.find_live(tx))):
        raise CopyRefused(
            f"{location} has live workers; stop them, or run `actors drain "
            f"{' '.join(map(str, live))}` on it. One that was killed counts until its lease ends"
        )


# The source


def check_source(tx: Transaction, location: str) -> Operation[Mark | None]:
    """Its mark, if an earlier run has made one."""
    yield from check_usable(tx, location)
    if not (mark := (yield from read(tx, SOURCE))):
        yield from _check_no_workers(tx, location)
    return mark


def mark_source(tx: Transaction, location: str, mark: Mark) -> Operation[None]:
    if (yield from _read_locked(tx, SOURCE)):
        raise CopyRefused(f"another copy of {location} has just begun")
    yield from triggers.refuse_writes(tx, _moved_to(mark.other))
    yield from check_source(tx, location)  # Again, now that no worker can join.
    tx.defer(_ADD, {"side": SOURCE, "id": mark.id, "other": mark.other})


@reads_clock_itself
def check_still_marked(tx: Transaction, copy_id: str) -> Operation[None]:
    mark = yield from read(tx, SOURCE)
    if not mark or mark.id != copy_id:
        raise CopyRefused("the copy was undone while it ran")


def unmark_source(tx: Transaction) -> Operation[Mark | None]:
    if mark := (yield from _read_locked(tx, SOURCE)):
        yield from triggers.allow_writes(tx)
        tx.defer(_DELETE, {"side": SOURCE})
    return mark


# The target. `wanted` is the mark that this copy gives it.


def check_target(tx: Transaction, location: str, wanted: Mark) -> Operation[Mark | None]:
    """Its mark, if an earlier run of this copy has made one."""
    mark = yield from read(tx, TARGET)
    if mark and mark.id == wanted.id:
        return mark
    if mark and not mark.finished:
        # If it is of this source, that was reopened since, and the copy starts over.
        if mark.other != wanted.other:
            raise CopyRefused(f"{location}: {_unfinished_from(mark.other)}")
    elif (yield _ANY_JOB, {}):
        raise CopyRefused(f"{location} has jobs of its own; copy to a new database or schema")
    elif moved := (yield from read(tx, SOURCE)):
        raise CopyRefused(f"{location}: {_moved_to(moved.other)}")
    else:
        yield from _check_no_workers(tx, location)
    return None


def claim_target(tx: Transaction, location: str, wanted: Mark) -> Operation[Mark]:
    mark = yield from _read_locked(tx, TARGET)
    if mark and mark.id == wanted.id:
        return mark
    yield from triggers.refuse_writes(tx, _unfinished_from(wanted.other))
    yield from check_target(tx, location, wanted)  # Again, now that no job can arrive.
    tx.defer(_DELETE, {"side": TARGET})
    tx.defer(_ADD, {"side": TARGET, "id": wanted.id, "other": wanted.other})
    yield from triggers.despite_triggers(tx, _empty(tx))
    return wanted


def advance(tx: Transaction, mark: Mark, place: Place) -> Operation[None]:
    yield from _check_unchanged(tx, mark)
    tx.defer(_ADVANCE, {"side": TARGET, "place": json.dumps(place)})


def finish_target(tx: Transaction, mark: Mark, highest: Mapping[str, int]) -> Operation[None]:
    yield from _check_unchanged(tx, mark)
    yield from triggers.allow_writes(tx)
    yield from ids.skip_past(tx, highest)
    tx.count_again((yield _TAKE_SHARDS, {}))
    tx.defer(_EVICT_WORKERS, {})
    tx.defer(_FINISH, {"side": TARGET})


def give_up_target(tx: Transaction, wanted: Mark) -> Operation[bool]:
    """Empty it, if it is an unfinished copy of this source. Returns whether it was."""
    mark = yield from _read_locked(tx, TARGET)
    if not mark or mark.finished or (mark.id != wanted.id and mark.other != wanted.other):
        return False
    yield from triggers.allow_writes(tx)
    yield from _empty(tx)
    tx.defer(_DELETE, {"side": TARGET})
    return True


def _check_unchanged(tx: Transaction, mark: Mark) -> Operation[None]:
    if (yield from _read_locked(tx, TARGET)) != mark:
        raise CopyRefused("another `actors copy` is at work on the target, so this one has stopped")


def _empty(tx: Transaction) -> Operation[None]:
    verb = "TRUNCATE TABLE" if tx.dialect.concurrent else "DELETE FROM"
    yield [(f"{verb} {table.name}", {}) for table in copied_tables()]
