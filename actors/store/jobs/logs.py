"""The lines that jobs log.

A line can be sent twice. So each row says which attempt's line it is, and the job's last row shows
what is new.

A workflow runs again from its first line after each wait. What it logs on the way back to where it
was is left out, if an earlier run of the same attempt stored the very same line.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from actors.model.logs import MOST_LINES, LogLine, NewLine, NewLines
from actors.model.records import moment
from actors.model.work import Claim
from actors.store.sql.operation import Operation, chunks, reads_clock_itself, together
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_OF_LAST_ROW = "(SELECT %s FROM actors_logs l WHERE l.job_id = j.id ORDER BY l.line DESC LIMIT 1)"
_LAST_ROWS = f"""
    SELECT id, {_OF_LAST_ROW % "l.line"}, {_OF_LAST_ROW % "l.token"}, {_OF_LAST_ROW % "l.serial"},
        (SELECT 1 FROM actors_steps s WHERE s.job_id = j.id LIMIT 1)
    FROM actors_jobs j WHERE id IN :ids"""
_OF_EARLIER_RUNS = """
    SELECT DISTINCT level, message FROM actors_logs
    WHERE job_id = :id AND attempt = :attempt AND token <> :token AND message IN :messages"""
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
    job_has_steps: int | None = None


def read_last_rows(ids: Collection[int]) -> Operation[dict[int, _LastRow]]:
    rows = (yield _LAST_ROWS, {"ids": ids}) if ids else ()
    return {job: _LastRow(*row) for job, *row in rows if row[0]}


def add(
    tx: Transaction, logs: Sequence[tuple[Claim, NewLines]], last_rows: Mapping[int, _LastRow]
) -> Operation[None]:
    """The caller has the jobs' rows locked."""
    by_job = {claim.id: (claim, lines) for claim, lines in logs}
    workflows = [job for job in by_job if last_rows.get(job, _LastRow()).job_has_steps]
    found = yield from together(*[_find_repeats(*by_job[job]) for job in workflows])
    repeats = dict(zip(workflows, found, strict=True))
    rows: list[tuple[Any, ...]] = []
    for job, (claim, lines) in by_job.items():
        last = last_rows.get(job, _LastRow())
        if new := list(_new_rows(claim, lines, last, repeats.get(job, ()))):
            rows += new
            if (last_to_go := new[-1][1] - MOST_LINES) > 0:
                tx.defer(_TRIM, {"id": job, "line": last_to_go})
    for some in chunks(rows):
        tx.defer(_INSERT, {"rows": Rows.of(_COLUMNS, some)})


def _texts(line: NewLine) -> tuple[str, str]:
    # As JSON in ASCII, like payloads, so that a database of any encoding takes them.
    return json.dumps(line.level), json.dumps(line.text)


def _find_repeats(claim: Claim, log: NewLines) -> Operation[set[int]]:
    """The serials of the lines that an earlier run has stored."""
    if not (texts := {line.serial: _texts(line) for line in log.lines if line.may_repeat}):
        return set()
    run = {"id": claim.id, "attempt": claim.failures + 1, "token": claim.origin.token}
    messages = list({message for _, message in texts.values()})
    stored = set(map(tuple, (yield _OF_EARLIER_RUNS, run | {"messages": messages})))
    return {serial for serial, each in texts.items() if each in stored}


def _new_rows(
    claim: Claim, log: NewLines, last: _LastRow, repeats: Collection[int]
) -> Iterator[tuple[Any, ...]]:
    """Lines that a flood pushed out leave a gap in the numbers. Repeats leave none."""
    token, attempt = claim.origin.token, claim.failures + 1
    dealt_with = max(log.taken, last.serial if last.token == token else 0)
    offset = last.line - dealt_with
    for line in log.lines:
        if line.serial <= dealt_with:
            continue
        if line.serial in repeats:
            offset -= 1
        else:
            number = offset + line.serial
            yield claim.id, number, token, line.serial, attempt, line.at, *_texts(line)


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
