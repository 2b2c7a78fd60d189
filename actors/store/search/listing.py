"""Lists and counts of jobs for a screen, at a cost that has a bound whatever is stored."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from actors.model import history
from actors.model.records import ErrorInfo, Progress, moment
from actors.model.states import State
from actors.store.history.error_groups import find_groups
from actors.store.schema.stored_json import read_progress
from actors.store.search import sources
from actors.store.search.filter import Filter
from actors.store.search.ids import find_within
from actors.store.sql.operation import Operation, reads_clock_itself
from actors.store.transaction import STATES, Transaction

GLIMPSE = 160
# How many jobs are looked at. Those of a search by error have their errors read too.
_MOST_FOR_A_PAGE = 5000
_MOST_COUNTED, _MOST_COUNTED_BY_ERROR = 200_000, 20_000

_SUMMARIES = f"""
    SELECT id, task, queue, key, state, failures, parent_id, created_at, run_at, started_at,
        finished_at, progress, CASE WHEN state <> 'completed' THEN errors END,
        substr({{arguments}}, 1, {GLIMPSE})
    FROM actors_jobs WHERE id IN :ids ORDER BY id DESC"""


class JobSummary(NamedTuple):
    """As much of a job as a list shows. A hundred whole ones can take a gigabyte."""

    id: int
    task: str
    queue: str
    key: str | None
    state: State
    failures: int
    parent_id: int | None
    created_at: datetime
    run_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    progress: Progress | None
    error: ErrorInfo | None
    """The latest, unless the job has completed."""
    arguments: str
    """The start of their JSON."""


class Listing(NamedTuple):
    jobs: list[JobSummary]
    older: int | None
    """The ceiling of the next page, if there may be one."""
    is_cut_short: bool
    """Whether the search stopped before it had filled the page."""


class Counted(NamedTuple):
    jobs: int
    match: Filter
    """It selects those jobs and no later ones. With a floor, older ones were not looked at."""


def list_jobs(tx: Transaction, match: Filter, limit: int) -> Operation[Listing]:
    ids, floor = yield from find_within(tx, match, limit + 1, _MOST_FOR_A_PAGE)
    older = ids[limit - 1] if len(ids) > limit else floor or None
    return Listing((yield from summarize(tx, ids[:limit])), older, bool(floor))


@reads_clock_itself
def summarize(tx: Transaction, ids: Sequence[int]) -> Operation[list[JobSummary]]:
    jobs = []
    for row in (yield _SUMMARIES, {"ids": ids}) if ids else ():
        job_id, task, queue, key, state, failures, parent_id, *times, progress, errors, start = row
        created_at, run_at, started_at, finished_at = times
        summary = JobSummary(
            id=job_id,
            task=task,
            queue=queue,
            key=key or None,
            state=State(state),
            failures=failures,
            parent_id=parent_id,
            created_at=moment(created_at),
            run_at=moment(run_at),
            started_at=moment(started_at),
            finished_at=moment(finished_at),
            progress=read_progress(progress),
            error=history.latest(errors),
            arguments=start if isinstance(start, str) else start.decode(errors="replace"),
        )
        jobs.append(summary)
    return jobs


@reads_clock_itself
def look_up_counts(
    tx: Transaction, match: Filter, among: Collection[str] = STATES
) -> Operation[Counter[str] | None]:
    """How many jobs of each state match, if stored counts say so."""
    states = match.states(among)
    if match._replace(state=None, queue=None, task=None, error_group=None) != Filter():
        return None
    if match.error_group:
        groups = yield from find_groups(tx, match.queue, match.task, match.error_group)
        dead = sum(group.count for group in groups) if State.DEAD in states else 0
        return Counter({State.DEAD.value: dead})
    counts: Counter[str] = Counter()
    for (_, state), jobs in (yield from sources.count_by_queue(match, states)).items():
        counts[state] += jobs
    return counts


def count(tx: Transaction, match: Filter, among: Collection[str]) -> Operation[Counted]:
    """The jobs that an action would touch."""
    if (counts := (yield from look_up_counts(tx, match, among))) is not None:
        return Counted(counts.total(), match._replace(as_of=tx.now))
    most = _MOST_COUNTED if match.error is None else _MOST_COUNTED_BY_ERROR
    ids, floor = yield from find_within(tx, match, most, most, among)
    floor = ids[-1] if len(ids) == most else floor
    return Counted(len(ids), match._replace(as_of=tx.now, floor=floor))
