"""Choosing where to look: ranges of indexes that between them hold every job that may match.

No index holds all the jobs of a task, since every enqueue and claim would pay for it. Its pending
and running jobs are found in the indexes that claims use, and the others in `actors_by_task`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from actors.model.states import State
from actors.store.claim import ready_index
from actors.store.claim.groups import Lane
from actors.store.limits.policies import Policies
from actors.store.schema.indexes import AT_REST, KEYED, PARKED, READY, SUSPECT
from actors.store.search.filter import Filter
from actors.store.sql.operation import Operation, together
from actors.store.transaction import STATE_SUMS, STATES, Transaction

_FEW = 500  # So many jobs are read sooner than a better way to them is found.
_MOST_GROUPS = 20
_MOST_TASKS = 200

_COUNTS = f"SELECT queue, {STATE_SUMS} FROM actors_counts WHERE %s GROUP BY queue"
_TASKS = f"SELECT task, {STATE_SUMS} FROM actors_counts WHERE %s GROUP BY task"
_ALL_JOBS = f"SELECT CAST(sum({' + '.join(STATES)}) AS bigint) FROM actors_counts"
_IN_LANE = "queue = :queue AND task = :task"
_TAGGED = """
    SELECT job_id AS id FROM actors_tags INDEXED BY actors_by_tag
    WHERE tag = :tag AND (job_id + 0) < :before AND (job_id + 0) >= :floor
        AND (SELECT %s FROM actors_jobs WHERE id = actors_tags.job_id)
    ORDER BY (job_id + 0) DESC LIMIT :limit"""
_OF_CAUSE = """
    SELECT job_id AS id FROM actors_deaths d INDEXED BY actors_deaths_by_cause
    WHERE cause = :error_group AND (job_id + 0) < :before AND (job_id + 0) >= :floor
        AND (SELECT %s FROM actors_jobs WHERE id = d.job_id)
    ORDER BY (job_id + 0) DESC LIMIT :limit"""


class Source(NamedTuple):
    """A query for the newest `:limit` ids from `:floor` to `:before`, with a gap for a test."""

    statement: str
    parameters: dict[str, Any]


def _range(index: str, condition: str, order: str = "{place}", **parameters: Any) -> Source:
    table = f"actors_jobs INDEXED BY {index}" if index else "actors_jobs"
    where = f"{condition} AND {order} < :before AND {order} >= :floor AND %s"
    return Source(
        f"SELECT id FROM {table} WHERE {where} ORDER BY {order} DESC LIMIT :limit", parameters
    )


def _sorted(index: str, condition: str, **parameters: Any) -> Source:
    """A range that is not in the order of ids, so that all of it is read."""
    return _range(index, condition, "(id + 0)", **parameters)


_EVERY_JOB = _range("", "true", "id")
_RUNNING = _sorted("actors_running", "state = 'running'")
_SCHEDULED = _sorted("actors_scheduled", "state = 'scheduled'")


def choose(
    tx: Transaction, match: Filter, states: Sequence[str], limit: int
) -> Operation[list[Source]]:
    counts = yield from count_by_queue(match, states)
    matching = sum(counts.values())
    if not matching:
        return []
    if match.error_group:
        return [Source(_OF_CAUSE, {})] if State.DEAD in states else []
    if match.parent_id is not None:
        return [_range("actors_children", "parent_id = :parent_id")]
    if match.unique_key:  # The index is that of the view `actors_status`.
        return [_sorted("actors_by_unique_key", "CAST(unique_key || '' AS text) = :unique_key")]
    of_state = _of_state(match.state, matching, limit)
    # The dead jobs of a busy tenant, say, are better found among the few that are dead.
    counts_lead_to_few = matching <= _FEW and (match.task or (of_state and not match.queue))
    if match.tag and not counts_lead_to_few:
        return [Source(_TAGGED, {})]
    if match.key and not counts_lead_to_few:
        return [_range("actors_by_key", f"{KEYED} AND key = :key")]
    if match.task:
        return (yield from _of_task(tx, match.task, counts, limit))
    return [of_state or _EVERY_JOB]


def choose_by_task(
    tx: Transaction, match: Filter, states: Sequence[str], limit: int
) -> Operation[list[Source] | None]:
    """For jobs of a state or a queue that the newer jobs hide. None if it is no better way."""
    if (
        match.task
        or match.key
        or match.tag
        or match.unique_key
        or match.parent_id
        or match.error_group
    ):
        return None
    counts = yield _TASKS % ("queue = :queue" if match.queue else "true"), match._asdict()
    tasks = [task for task, *jobs in counts if any(jobs[STATES.index(x)] for x in states)]
    if len(tasks) > _MOST_TASKS or not (match.state or match.queue):
        return None

    def of_task(task: str) -> Operation[list[Source]]:
        chosen = yield from choose(tx, match._replace(task=task), states, limit)
        return [Source(text, own | {"task": task}) for text, own in chosen]

    return [each for chosen in (yield from together(*map(of_task, tasks))) for each in chosen]


def count_by_queue(match: Filter, states: Sequence[str]) -> Operation[dict[tuple[str, str], int]]:
    """How many jobs of the filter's queue and task there are, by queue and state."""
    lane = [f"{name} = :{name}" for name in ("queue", "task") if getattr(match, name)]
    rows = yield _COUNTS % " AND ".join(["true", *lane]), match._asdict()
    return {
        (queue, state): jobs
        for queue, *by_state in rows
        for state, jobs in zip(STATES, by_state, strict=True)
        if jobs and state in states
    }


def _of_state(state: str | None, jobs: int, limit: int) -> Source | None:
    if state and f"'{state}'" in PARKED:
        return _range("actors_parked", f"{PARKED} AND state = '{state}'")
    if state in (State.RUNNING, State.SCHEDULED) and jobs < 20 * limit + 5000:
        return _RUNNING if state == State.RUNNING else _SCHEDULED
    return None


def _of_task(
    tx: Transaction, task: str, counts: dict[tuple[str, str], int], limit: int
) -> Operation[list[Source]]:
    sources = []
    for state in {state for _, state in counts} - {State.PENDING}:
        # The state is a parameter, so that PostgreSQL cannot use the index of that state.
        at_rest = f"{AT_REST} AND task = :task AND state = :state"
        is_running = state == State.RUNNING
        sources.append(_RUNNING if is_running else _range("actors_by_task", at_rest, state=state))
    for (queue, state), jobs in counts.items():
        if state == State.PENDING:
            ready = yield from _of_ready_jobs(tx, queue, task, jobs, limit)
            if ready is None:
                return [_EVERY_JOB]
            suspects = _sorted("actors_suspects", f"{SUSPECT} AND {_IN_LANE}", queue=queue)
            sources += [*ready, suspects]
    return sources


def _of_ready_jobs(
    tx: Transaction, queue: str, task: str, jobs: int, limit: int
) -> Operation[list[Source] | None]:
    """None if they are so common that a walk through all jobs should meet enough of them sooner."""
    whole_lane = _sorted("actors_ready", f"{READY} AND {_IN_LANE}", queue=queue)
    if jobs <= _FEW:
        return [whole_lane]
    # The index has them in the order of ids only within each priority and key.
    lane = Lane(queue, task, Policies().rules(queue, task))
    groups = yield from ready_index.first_groups(tx, [lane], _MOST_GROUPS + 1, for_each_rank=True)
    if len(groups) <= _MOST_GROUPS:
        in_group = f"{READY} AND {_IN_LANE} AND rank = :rank AND key = :group_key"
        return [
            _range("actors_ready", in_group, queue=queue, rank=group.rank, group_key=group.key)
            for group in groups
        ]
    [(all_jobs,)] = yield _ALL_JOBS, {}
    expected_walk = limit * all_jobs / jobs
    return [whole_lane] if jobs < expected_walk else None
