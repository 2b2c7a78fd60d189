"""What running jobs count for under caps.

Most count for 1 and have no key, and the counts show those at no cost. The *unusual* ones have an
index of their own: jobs with keys or costs, and the jobs of a batch, which count once together.

That index is in the order of starts. While an old snapshot is held it keeps an entry for every job
that has run, so a worker reads it only from the start of the oldest job that it last saw running.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from actors.model.limit import read_costs
from actors.store.schema.indexes import RUNNING_UNUSUAL
from actors.store.sql.operation import Query
from actors.store.sql.rows import Rows

FOLLOWS = "follows"
"""What a job is charged that runs in a batch which another job leads."""
HAS_SLOT = f"coalesce(charged, '') <> '{FOLLOWS}'"

_BY_LANE = """
    SELECT queue, task, '', NULL, CAST(sum(running) AS bigint), 0 FROM actors_counts
    GROUP BY queue, task"""
_GROUPED = """
    SELECT j.queue, j.task, j.key, coalesce(charged, costs), count(*), min(j.started_at)
    FROM %s GROUP BY 1, 2, 3, 4"""
_UNUSUAL = f"actors_jobs j INDEXED BY actors_running_unusual WHERE {RUNNING_UNUSUAL}"
_OF_TASK = f"{_UNUSUAL} AND j.task = r.task AND j.started_at >= r.started_at"
_SINCE = _GROUPED % f"{{rows}} CROSS JOIN {_OF_TASK}"
# Once statistics say that few jobs run, PostgreSQL would make a plain join read the whole index.
_SEEKS_SINCE = _GROUPED % (
    f"""{{rows}} CROSS JOIN LATERAL (
        SELECT queue, task, key, charged, costs, started_at FROM {_OF_TASK} ORDER BY started_at
    ) AS j"""
)
_SET_CHARGES = """
    UPDATE actors_jobs SET charged = r.charged FROM {rows} WHERE actors_jobs.id = {one}r.id{end}"""

BY_LANE: Query = _BY_LANE, {}
"""All running jobs, as if each counted for 1."""
ALL_UNUSUAL: Query = _GROUPED % _UNUSUAL, {}


class Running(NamedTuple):
    """Some running jobs that are alike."""

    queue: str
    task: str
    key: str
    charge: str | None
    jobs: int
    since: float


def unusual_of(tasks: Mapping[str, float], *, is_postgres: bool) -> Query:
    """Each task comes with a time before which none of its running jobs has started."""
    statement = _SEEKS_SINCE if is_postgres else _SINCE
    return statement, {"rows": Rows.of("task started_at", sorted(tasks.items()))}


def total(running: Iterable[Running], limit: str) -> int:
    """What these count for under a named limit or, with no name, under any other."""
    counted = [(x.charge, x.jobs) for x in running if x.charge != FOLLOWS]
    if not limit:
        return sum([jobs for _, jobs in counted])
    return sum([jobs * read_costs(charge).get(limit, 1) for charge, jobs in counted])


def set_charges(charges: Sequence[tuple[int, str | None]]) -> Query:
    """Store what each of these jobs, given by its id, is charged."""
    return _SET_CHARGES, {"rows": Rows.of("id charged", charges)}
