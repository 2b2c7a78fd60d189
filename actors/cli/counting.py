"""`actors jobs --count-by`: whose jobs they are, or what they died of."""

import sys
from collections import Counter
from typing import Any

import actors
from actors.cli.exits import note
from actors.cli.output import note_unknown_names, print_json, print_table, progress
from actors.support.error_groups import error_pattern
from actors.support.paging import visit_jobs
from actors.support.spelling import plural

FIELDS = "key", "task", "queue", "state", "error"

_ERROR_WIDTH = 120
_JOBS_PER_UPDATE = 1000


async def print_counts(
    client: actors.Client, field: str, most: int, as_json: bool, filters: dict[str, Any]
) -> None:
    groups: Counter[str | None] = Counter()
    total = 0
    with progress("Counted") as update:

        def count(job: actors.JobInfo) -> None:
            nonlocal total
            groups[_last_error(job) if field == "error" else getattr(job, field)] += 1
            total += 1
            if total % _JOBS_PER_UPDATE == 0:
                update(total)

        await visit_jobs(client, count, sys.maxsize, **filters)
    rows = [(jobs, group) for group, jobs in groups.most_common(most)]
    if as_json:
        print_json([{field: group, "jobs": jobs} for jobs, group in rows])
    elif rows:
        print_table([("JOBS", field.upper()), *rows])
    if not total:
        await note_unknown_names(client, filters)
    more = f", in {len(groups):,} groups; --limit shows more" if len(groups) > most else ""
    note(f"{plural(total, 'job')} in all{more}.")


def _last_error(job: actors.JobInfo) -> str | None:
    return error_pattern(str(job.errors[-1])[:_ERROR_WIDTH]) if job.errors else None
