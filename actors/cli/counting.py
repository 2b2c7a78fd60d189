"""`actors jobs --count-by`: whose jobs they are, or what they died of."""

import itertools
import operator
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import actors
from actors.cli.exits import note
from actors.cli.output import note_unknown_names, print_json, print_table, progress
from actors.ops.jobs import count_jobs, group_error, visit_jobs
from actors.spelling import plural

T = TypeVar("T")

FIELDS = "key", "task", "queue", "state", "error"

_ERROR_WIDTH = 120
_JOBS_PER_UPDATE = 1000


class _Count(NamedTuple):
    jobs: int
    value: str | None
    error_group: str | None = None


async def print_counts(
    client: actors.Client, field: str, most: int, as_json: bool, filters: dict[str, Any]
) -> None:
    counts = await (_by_cause(client, filters) if field == "error" else _by(client, field, filters))
    largest = sorted(counts, key=lambda each: -each.jobs)[:most]
    names = ["jobs", field, "error_group"][: 3 if any(x.error_group for x in largest) else 2]
    if as_json:
        print_json([dict(zip(names, each, strict=False)) for each in largest])
    elif largest:
        print_table([[name.upper() for name in names], *(x[: len(names)] for x in largest)])
    if not counts:
        await note_unknown_names(client, filters)
    more = f", in {len(counts):,} groups; --limit shows more" if len(counts) > most else ""
    note(f"{plural(sum(each.jobs for each in counts), 'job')} in all{more}.")


async def _count(
    client: actors.Client, group_of: Callable[[actors.JobInfo], T], filters: dict[str, Any]
) -> Counter[T]:
    groups: Counter[T] = Counter()
    seen = itertools.count(1)
    with progress("Counted") as update:

        def count(job: actors.JobInfo) -> None:
            groups[group_of(job)] += 1
            if (total := next(seen)) % _JOBS_PER_UPDATE == 0:
                update(total)

        await visit_jobs(client, count, sys.maxsize, **filters)
    return groups


async def _by(client: actors.Client, field: str, filters: dict[str, Any]) -> list[_Count]:
    groups = await _count(client, operator.attrgetter(field), filters)
    return [_Count(jobs, value) for value, jobs in groups.items()]


async def _by_cause(client: actors.Client, filters: dict[str, Any]) -> list[_Count]:
    """Dead jobs by their error groups. The others are grouped alike, by their latest error."""
    samples: dict[object, str] = {}

    def cause_of(job: actors.JobInfo) -> object:
        if not job.errors:
            return None
        cause = job.task, job.errors[-1].type, job.errors[-1].line
        samples.setdefault(cause, str(job.errors[-1])[:_ERROR_WIDTH])
        return cause

    states = [state for state in actors.State if filters.get("state") in (None, state)]
    causes: Counter[object] = Counter()
    for state in set(states) - {actors.State.DEAD}:
        causes += await _count(client, cause_of, filters | {"state": state})
    counts = [_Count(jobs, samples.get(cause)) for cause, jobs in causes.items()]
    if actors.State.DEAD in states:
        for group in await client.error_groups(filters.get("task"), filters.get("queue")):
            if filters.get("error_group") in (None, group.id):
                of_group: dict[str, Any] = filters | {"error_group": group.id}
                jobs = await count_jobs(client, **of_group)
                counts.append(_Count(jobs, group_error(group)[:_ERROR_WIDTH], group.id))
    return [each for each in counts if each.jobs]
