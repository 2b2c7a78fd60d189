"""Keeping `actors_tags` in step with the tags of jobs."""

import functools
import json
from collections.abc import Iterable
from typing import Any

from actors.store.jobs.entries import Entries
from actors.store.sql.operation import Operation, chunks
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_MOST_JOBS = 2000

_INSERT = "INSERT INTO actors_tags (job_id, tag) SELECT job_id, name FROM {rows}"
_DELETE = "DELETE FROM actors_tags WHERE job_id IN :ids"

INSERT_FOR_GIVEN_IDS = """
    INSERT INTO actors_tags (job_id, tag) SELECT ids[position + 1], tag
    FROM (SELECT array_agg(id ORDER BY id) AS ids FROM given) AS stored,
        unnest(CAST(:tagged AS integer[]), CAST(:tag_names AS text[])) AS pair(position, tag)"""
"""For PostgreSQL, in the statement whose `given` has the ids of the new jobs."""


def parameters_for_given_ids(entries: Entries) -> dict[str, Any]:
    pairs = _pairs(entries, enumerate(entries.new))
    return {"tagged": [position for position, _ in pairs], "tag_names": [tag for _, tag in pairs]}


def write(tx: Transaction, entries: Entries) -> Operation[None]:
    """Store the tags of the new jobs, and exchange those of the replaced ones."""
    replaced = [(holder.id, position) for holder, position in entries.replaced.items()]
    if replaced:
        tx.defer(_DELETE, {"ids": [job_id for job_id, _ in replaced]})
    jobs = [(entries.ids[position], position) for position in entries.new] + replaced
    for some in chunks(jobs, _MOST_JOBS):
        if pairs := _pairs(entries, some):
            tx.defer(_INSERT, {"rows": Rows.of("job_id name", pairs)})
        if len(jobs) > _MOST_JOBS:
            yield []  # Sends it, so that they are not all in memory at once.


def _pairs(entries: Entries, jobs: Iterable[tuple[int, int]]) -> list[tuple[int, str]]:
    """Each job with each of its tags. A job is given as its number and its entry's position."""
    read = functools.cache(json.loads)
    return [(job, tag) for job, n in jobs for tag in read(entries.placements[n].tags or "[]")]
