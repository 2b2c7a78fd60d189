"""Adding to streams. Whoever calls these has the jobs' rows locked."""

from collections.abc import Collection, Mapping, Sequence

from actors.model.streams import MOST_BYTES, OUTSIDE, StreamChanges
from actors.model.work import Claim
from actors.store.sql.operation import Operation, chunks, together
from actors.store.sql.rows import Rows
from actors.store.streams.head import Head, Item
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic

_TRIM_EVERY_BYTES = 2**20  # Trimming passes over the whole stream.
_COLUMNS = " ".join(("job_id", *Item._fields))

_HEADS = "SELECT job_id, head FROM actors_streams WHERE job_id IN :ids"
_OF_TURNS = f"""
    SELECT {", ".join(Item._fields)} FROM actors_stream_items
    WHERE job_id = :id AND number >= :since AND turn BETWEEN :first AND :last ORDER BY number"""
_FIRST_TURN = f"""
    SELECT {", ".join(Item._fields)} FROM actors_stream_items
    WHERE job_id = :id AND number >= :since AND turn IS NOT NULL ORDER BY turn, number LIMIT 1"""
# A step's mark takes back all that it had emitted, so what stands is what follows its last.
_LAST_MARKS = """
    SELECT step, max(number) FROM actors_stream_items
    WHERE job_id = :id AND number >= :since AND resets_from IS NOT NULL GROUP BY step"""
_SPANS = f"""
    SELECT step, min(number), max(number) FROM actors_stream_items
    WHERE job_id = :id AND number >= :since AND step <> '{OUTSIDE}' GROUP BY step"""
_INSERT = "INSERT INTO actors_stream_items ({names}) SELECT {names} FROM {rows}"
_SET_HEADS = """
    INSERT INTO actors_streams ({names}) SELECT {names} FROM {rows} WHERE true
    ON CONFLICT (job_id) DO UPDATE SET head = excluded.head"""
_TRIM = "DELETE FROM actors_stream_items WHERE job_id = :id AND bytes_so_far <= :bytes"


def read_heads(ids: Collection[int]) -> Operation[dict[int, Head]]:
    rows = (yield _HEADS, {"ids": ids}) if ids else ()
    return {job: Head.read(text) for job, text in rows}


def add(
    tx: Transaction, changes: Sequence[tuple[Claim, StreamChanges]], heads: dict[int, Head]
) -> Operation[None]:
    heads = {claim.id: heads.get(claim.id) or Head() for claim, _ in changes}
    by_turn: dict[int, dict[int, Item]] = {job: {} for job in heads}
    yield from together(
        *[
            _read_turns(claim.id, heads[claim.id], turns, by_turn[claim.id])
            for claim, new in changes
            if (turns := heads[claim.id].turns_in_doubt(new))
        ]
    )
    items: dict[int, list[Item]] = {job: [] for job in heads}
    sizes = {job: head.bytes_so_far for job, head in heads.items()}
    for claim, new in changes:
        items[claim.id] += heads[claim.id].apply(claim, new, by_turn[claim.id])
    _save(tx, heads, items)
    for job, head in heads.items():
        has_grown = head.bytes_so_far // _TRIM_EVERY_BYTES > sizes[job] // _TRIM_EVERY_BYTES
        if has_grown and head.bytes_so_far > MOST_BYTES:
            tx.defer(_TRIM, {"id": job, "bytes": head.bytes_so_far - MOST_BYTES})


def rewind(
    tx: Transaction, job: int, head: Head, restarts: int, steps: Collection[str] | None
) -> Operation[None]:
    """For a replay that drops these steps, or with None the whole history."""
    if head.restarts != restarts:  # It has emitted nothing in this history.
        return
    _save(tx, {job: head}, {job: head.close_tries()})
    marks = yield from _take_back_steps(job, head, steps)
    firsts = [mark.resets_from or 0 for mark in marks]
    since = head.history_from if steps is None else min(firsts, default=head.last + 1)
    for row in (yield _FIRST_TURN, {"id": job, "since": since}):
        marks += head.take_back_turns(Item(*row))
    head.settled = 0  # What the dropped steps led to may now turn out otherwise.
    _save(tx, {job: head}, {job: marks})


def _take_back_steps(job: int, head: Head, steps: Collection[str] | None) -> Operation[list[Item]]:
    bounds = {"id": job, "since": head.history_from}
    marked, spans = yield [(_LAST_MARKS, bounds), (_SPANS, bounds)]
    last_marks = dict(marked)
    marks = []
    for step, first, last in sorted(spans, key=lambda span: span[1]):
        if (steps is None or step in steps) and last > last_marks.get(step, 0):
            marks.append(head.mark(step, first))
    return marks


def _read_turns(job: int, head: Head, turns: list[int], into: dict[int, Item]) -> Operation[None]:
    bounds = {"id": job, "since": head.history_from, "first": min(turns), "last": max(turns)}
    for row in (yield _OF_TURNS, bounds):
        item = Item(*row)
        into[item.turn or 0] = item  # The latest of each turn is the one that stands.


def _save(tx: Transaction, heads: Mapping[int, Head], items: Mapping[int, list[Item]]) -> None:
    for some in chunks([(job, *item) for job in items for item in items[job]]):
        tx.defer(_INSERT, {"rows": Rows.of(_COLUMNS, some)})
    if rows := [(job, head.write()) for job, head in heads.items()]:
        tx.defer(_SET_HEADS, {"rows": Rows.of("job_id head", rows)})
        tx.wakeups.add(Topic.STREAM)
