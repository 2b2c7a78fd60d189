"""Where a job's output ends, so that a screen can read the last of it alone."""

from actors.model.streams import BYTES_PER_ITEM
from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.transaction import Transaction

_ENTRY_BEFORE = """
    SELECT max(ordinal) FROM (
        SELECT ordinal FROM actors_steps WHERE job_id = :id ORDER BY ordinal LIMIT :limit
    ) AS earlier"""
_FROM_THE_END = "FROM actors_stream_items WHERE job_id = :id ORDER BY number DESC"
_STREAM_TAIL = f"""
    SELECT min(number) FROM (SELECT number, bytes_so_far {_FROM_THE_END} LIMIT :limit) AS latest
    WHERE bytes_so_far + :size > (SELECT bytes_so_far {_FROM_THE_END} LIMIT 1)"""


@reads_clock_itself
def last_line(tx: Transaction, job_id: int) -> Operation[int]:
    [(number,)] = yield "SELECT max(line) FROM actors_logs WHERE job_id = :id", {"id": job_id}
    return int(number or 0)


@reads_clock_itself
def stream_tail(tx: Transaction, job_id: int, size: int) -> Operation[int | None]:
    """The number after which a stream has about `size` bytes left. None if it is empty."""
    most_items = size // BYTES_PER_ITEM
    [(first,)] = yield _STREAM_TAIL, {"id": job_id, "size": size, "limit": most_items}
    return None if first is None else int(first) - 1


@reads_clock_itself
def entry_before(tx: Transaction, job_id: int, place: int) -> Operation[int]:
    """The number of the workflow's entry that has `place - 1` others before it."""
    [(number,)] = yield _ENTRY_BEFORE, {"id": job_id, "limit": place}
    return int(number or 0)
