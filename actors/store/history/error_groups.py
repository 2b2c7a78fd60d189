"""Reading the dead jobs by cause, at a cost that does not grow with their number."""

from collections import defaultdict
from typing import NamedTuple

from actors.model import history
from actors.model.causes import ErrorGroup
from actors.model.records import moment
from actors.store.sql.operation import Operation, chunks, reads_clock_itself
from actors.store.transaction import Transaction

_HISTORIES_AT_ONCE = 50

_OF_GROUP = """
    FROM actors_deaths d INDEXED BY actors_deaths_by_time
    WHERE d.cause = counted.cause AND d.queue = counted.queue"""
_PARTS = f"""
    SELECT cause, task, code, jobs,
        (SELECT finished_at {_OF_GROUP} ORDER BY finished_at LIMIT 1),
        (SELECT finished_at {_OF_GROUP} ORDER BY finished_at DESC LIMIT 1),
        (SELECT job_id {_OF_GROUP} ORDER BY finished_at DESC, job_id DESC LIMIT 1)
    FROM (
        SELECT cause, queue, task, max(code) AS code, CAST(sum(jobs) AS bigint) AS jobs
        FROM actors_death_counts WHERE %s GROUP BY cause, queue, task
    ) AS counted WHERE jobs > 0"""
_HISTORIES = "SELECT id, errors FROM actors_jobs WHERE id IN :ids"


class _Part(NamedTuple):
    """A group's jobs in one queue."""

    cause: str
    task: str
    line: str
    jobs: int
    first_at: float
    last_at: float
    latest_job: int


@reads_clock_itself
def find_groups(
    tx: Transaction, queue: str | None, task: str | None, cause: str | None = None
) -> Operation[list[ErrorGroup]]:
    """The largest first."""
    given = {"queue": queue, "task": task, "cause": cause}
    condition = " AND ".join(["true", *(f"{name} = :{name}" for name in given if given[name])])
    by_cause: dict[str, list[_Part]] = defaultdict(list)
    for part in map(_Part._make, (yield _PARTS % condition, given)):
        by_cause[part.cause].append(part)
    by_sample = {
        max(parts, key=lambda part: (part.last_at, part.latest_job)).latest_job: parts
        for parts in by_cause.values()
    }
    groups = []
    for ids in chunks(list(by_sample), _HISTORIES_AT_ONCE):
        histories = dict((yield _HISTORIES, {"ids": ids}))
        groups += [_group(by_sample[job_id], histories.get(job_id)) for job_id in ids]
    return sorted(groups, key=lambda group: (-group.count, group.task, group.id))


def _group(parts: list[_Part], errors: str | None) -> ErrorGroup:
    error = history.cause_of_end(errors)
    return ErrorGroup(
        id=parts[0].cause,
        task=parts[0].task,
        type=error.type if error else "",
        message=error.message if error else "",
        line=parts[0].line,
        count=sum(part.jobs for part in parts),
        first_at=moment(min(part.first_at for part in parts)),
        last_at=moment(max(part.last_at for part in parts)),
    )


@reads_clock_itself
def find_cause(tx: Transaction, job_id: int) -> Operation[str | None]:
    rows = yield "SELECT cause FROM actors_deaths WHERE job_id = :id", {"id": job_id}
    return str(rows[0][0]) if rows else None
