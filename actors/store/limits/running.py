"""What running jobs count for under caps.

Most count for 1, which the counts show at no cost. The few that count for more or less have an
index of their own: jobs with costs, and the jobs of a batch, which count once together.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from actors.model.limit import read_costs
from actors.store.schema.indexes import RUNNING_KEYED
from actors.store.sql.operation import Query
from actors.store.sql.rows import Rows

FOLLOWS = "follows"
"""What a job is charged that runs in a batch which another job leads."""
HAS_SLOT = f"coalesce(charged, '') <> '{FOLLOWS}'"

_CHARGE = "coalesce(charged, costs)"
# The counts come first. A job that ends between the two is then counted too high, never too low.
_BY_LANE = """
    SELECT queue, task, '', NULL, CAST(sum(running) AS bigint) FROM actors_counts
    GROUP BY queue, task"""
_UNUSUAL = f"""
    SELECT queue, task, '', {_CHARGE}, count(*) FROM actors_jobs INDEXED BY actors_running_costs
    WHERE state = 'running' AND (costs IS NOT NULL OR charged IS NOT NULL) GROUP BY 1, 2, 4"""
_BY_KEY = f"""
    SELECT queue, task, key, {_CHARGE}, count(*) FROM actors_jobs
    WHERE {RUNNING_KEYED} AND task IN :tasks AND key BETWEEN :low AND :high GROUP BY 1, 2, 3, 4"""
_SET_CHARGES = """
    UPDATE actors_jobs SET charged = r.charged FROM {rows} WHERE actors_jobs.id = {one}r.id{end}"""

BY_LANE: list[Query] = [(_BY_LANE, {}), (_UNUSUAL, {})]
"""All running jobs as if each counted for 1, and then those that do not."""


class Running(NamedTuple):
    """Some running jobs that are alike."""

    queue: str
    task: str
    key: str
    charge: str | None
    jobs: int


def total(running: Iterable[Running], limit: str) -> int:
    """What these count for under a named limit or, with no name, under any other."""
    counted = [(charge, jobs) for _, _, _, charge, jobs in running if charge != FOLLOWS]
    if not limit:
        return sum([jobs for _, jobs in counted])
    return sum([jobs * read_costs(charge).get(limit, 1) for charge, jobs in counted])


def by_key(tasks: Collection[str], keys: Collection[str]) -> Query:
    return _BY_KEY, {"tasks": tasks, "low": min(keys), "high": max(keys)}


def set_charges(charges: Sequence[tuple[int, str | None]]) -> Query:
    """Store what each of these jobs, given by its id, is charged."""
    return _SET_CHARGES, {"rows": Rows.of("id charged", charges)}
