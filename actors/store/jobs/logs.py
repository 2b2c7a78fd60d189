"""The lines that jobs log.

A line can be sent twice: by the loop that stores lines while a job runs, and again with the
outcome. So each row says which attempt's line it is, and the job's last row shows what is new.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from actors.model.logs import MOST_LINES, LogLine, NewLines
from actors.model.records import moment
from actors.store.sql.operation import Operation, chunks, reads_clock_itself, repeatable
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_LOCK = "SELECT id, token, state FROM actors_jobs WHERE id IN :ids ORDER BY id "
_OF_LAST_ROW = "(SELECT %s FROM actors_logs l WHERE l.job_id = j.id ORDER BY l.line DESC LIMIT 1)"
_LAST_ROWS = f"""
    SELECT id, {_OF_LAST_ROW % "l.line"}, {_OF_LAST_ROW % "l.token"}, {_OF_LAST_ROW % "l.serial"}
    FROM actors_jobs j WHERE id IN :ids"""
_COLUMNS = "job_id line token serial attempt logged_at level message"
_INSERT = "INSERT INTO actors_logs ({names}) SELECT {names} FROM {rows}"
_TRIM = "DELETE FROM actors_logs WHERE job_id = :id AND line <= :line"
_EXISTS = "SELECT 1 FROM actors_jobs WHERE id = :id"
_READ = """
    SELECT line, logged_at, level, attempt, message FROM actors_logs
    WHERE job_id = :id AND line > :after ORDER BY line"""


class _LastRow(NamedTuple):
    line: int = 0
    token: int = 0
    serial: int = 0


class Stored(NamedTuple):
    tokens: dict[int, int]
    """For each job whose lines were taken, the attempt that they came from."""
    locked: set[int]


@repeatable
@reads_clock_itself
def store_unless_locked(tx: Transaction, logs: Sequence[NewLines]) -> Operation[Stored]:
    """Waiting for one job would keep the others' rows locked."""
    return _store(tx, logs, _LOCK + "{skip}")


def store(tx: Transaction, logs: Sequence[NewLines]) -> Operation[None]:
    """Add the lines of those attempts that still have their jobs."""
    yield from _store(tx, logs, _LOCK + "{lock}")


def _store(tx: Transaction, logs: Sequence[NewLines], lock: str) -> Operation[Stored]:
    ids = {"ids": [each.job_id for each in logs]}
    # Two statements, so that the second sees the lines of whoever the first has waited for.
    locked, existing = yield [(lock, ids), (_LAST_ROWS, ids)]
    tokens = {job: token for job, token, _ in locked}
    completed = {job for job, _, state in locked if state == "completed"}
    last_rows = {job: _LastRow(*row) for job, *row in existing if row[0]}
    accepted = {
        each.job_id: each
        for each in logs
        if tokens.get(each.job_id) == each.token
        or (each.may_have_completed and each.job_id in completed)
    }
    rows: list[tuple[Any, ...]] = []
    for job, each in accepted.items():
        if new := list(_new_rows(each, last_rows.get(job, _LastRow()))):
            rows += new
            if (last_to_go := new[-1][1] - MOST_LINES) > 0:
                tx.defer(_TRIM, {"id": job, "line": last_to_go})
    for some in chunks(rows):
        tx.defer(_INSERT, {"rows": Rows.of(_COLUMNS, some)})
    passed_over = {job for job, *_ in existing if job not in tokens}
    return Stored({job: each.token for job, each in accepted.items()}, passed_over)


def _new_rows(log: NewLines, last: _LastRow) -> Iterator[tuple[Any, ...]]:
    already_stored = last.serial if last.token == log.token else 0
    of_earlier_attempts = last.line - already_stored
    for serial, at, level, text in log.lines:
        if serial > already_stored:
            # As JSON in ASCII, like payloads, so that a database of any encoding takes them.
            line, texts = of_earlier_attempts + serial, (json.dumps(level), json.dumps(text))
            yield log.job_id, line, log.token, serial, log.attempt, at, *texts


@reads_clock_itself
def read(tx: Transaction, job_id: int, after: int) -> Operation[list[LogLine] | None]:
    """None if there is no such job."""
    exists, rows = yield [(_EXISTS, {"id": job_id}), (_READ, {"id": job_id, "after": after})]
    if not exists:
        return None
    return [
        LogLine(line, moment(at), json.loads(level), attempt, json.loads(text))
        for line, at, level, attempt, text in rows
    ]
