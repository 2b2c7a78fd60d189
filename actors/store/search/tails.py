"""Where a job's output ends, so that a screen can read the last of it alone."""

from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.transaction import Transaction


@reads_clock_itself
def last_line(tx: Transaction, job_id: int) -> Operation[int]:
    [(number,)] = yield "SELECT max(line) FROM actors_logs WHERE job_id = :id", {"id": job_id}
    return int(number or 0)
