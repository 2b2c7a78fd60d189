"""Reading jobs."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from actors.model import history
from actors.model.records import ErrorInfo, JobInfo, SignalInfo, StepInfo, moment
from actors.model.states import FINISHED, Phase, State
from actors.model.tags import read_tags
from actors.model.work import BATCH_BYTES
from actors.store.journal import listing
from actors.store.schema.stored_json import read_progress
from actors.store.sql.operation import (
    Operation,
    chunks_by_size,
    count_fitting,
    reads_clock_itself,
    rows_of,
    together,
)
from actors.store.transaction import STATES, Transaction
from actors.store.workers import worker_of

# The reasons for an end that can come in the middle of an attempt.
_INTERRUPTIONS = ("Cancelled", "ChildFailed", "WorkerLost")

_INFO = """
    SELECT id, task, queue, key, unique_key, rank, {arguments}, state, phase, failures, crashes,
        parent_id, progress, CASE WHEN state = 'completed' THEN result END, errors,
        created_at, run_at, started_at, finished_at, verdict, headers, tags, timeout, expires_at,
        token
    FROM actors_jobs WHERE id IN :ids ORDER BY id DESC"""
# The other edges are those by which a job waits for the last holder of its unique key.
_DEPENDENCIES = """
    SELECT job_id, needs FROM actors_edges WHERE job_id IN :ids AND strict = 1
    ORDER BY job_id, needs"""
_ENDS = """
    SELECT id, state, task, CASE WHEN state = 'completed' THEN result END,
        CASE WHEN state = 'dead' OR state = 'cancelled' THEN errors END, created_at
    FROM actors_jobs WHERE id IN :ids ORDER BY id"""
_END_SIZE = "CASE WHEN finished_at IS NULL THEN 0 ELSE {end_size} END"
INFO_SIZE = "{payload_size} + {end_size}"
_SIZES = "SELECT id, %s FROM actors_jobs WHERE id IN :ids"
_CHILDREN = f"""
    SELECT id, {_END_SIZE} FROM actors_jobs INDEXED BY actors_children
    WHERE parent_id = :parent AND {{place}} > :after
        AND {{place}} >= (SELECT first_child FROM actors_jobs WHERE id = :parent)
    ORDER BY {{place}} LIMIT :limit"""
_UNFINISHED = f"""
    SELECT coalesce(sum({" + ".join(state for state in STATES if state not in FINISHED)}), 0)
        + CASE WHEN (SELECT min(id) FROM actors_inbox) IS NULL THEN 0 ELSE 1 END
    FROM actors_counts"""


class _Row(NamedTuple):
    id: int
    task: str
    queue: str
    key: str
    unique_key: str | None
    rank: int
    arguments: str | bytes
    state: str
    phase: int
    failures: int
    crashes: int
    parent_id: int | None
    progress: str | None
    result: str | None
    errors: str | None
    created_at: float
    run_at: float
    started_at: float | None
    finished_at: float | None
    final_state: str | None
    headers: str | None
    tags: str | None
    timeout: float | None
    expires_at: float | None
    token: int | None


class End(NamedTuple):
    """How a job stands, with its result or errors if it has ended.

    A workflow's call stores these as lists, so a new field needs a new version of the tables.
    """

    id: int
    state: str
    task: str
    result: str | None
    errors: str | None


@reads_clock_itself
def describe(tx: Transaction, ids: Sequence[int]) -> Operation[list[JobInfo]]:
    """Those of these jobs that exist, in statements of a bounded size. Give the newest first."""
    infos: list[JobInfo] = []
    for some in (yield from split_by_size(ids, INFO_SIZE)):
        infos += yield from read_infos(some)
    return infos


def split_by_size(ids: Sequence[int], size: str) -> Operation[Iterator[Sequence[int]]]:
    """Runs of these jobs that each fit in one statement. `size` is SQL for a job's bytes."""
    sizes = dict((yield _SIZES % size, {"ids": ids})) if len(ids) > 1 else {}
    return chunks_by_size(ids, [sizes.get(each, 0) for each in ids], BATCH_BYTES)


def read_infos(ids: Sequence[int]) -> Operation[list[JobInfo]]:
    rows, edges, steps_of, signals_of = yield from together(
        rows_of((_INFO, {"ids": ids})),
        rows_of((_DEPENDENCIES, {"ids": ids})),
        listing.describe(ids),
        listing.describe_unread(ids),
    )
    needs_of: dict[int, list[int]] = defaultdict(list)
    for job_id, need in edges:
        needs_of[job_id].append(need)
    jobs = map(_Row._make, rows)
    return [_info(job, steps_of[job.id], signals_of[job.id], needs_of[job.id]) for job in jobs]


def _info(
    job: _Row, its_steps: list[StepInfo], signals: list[SignalInfo], needs: list[int]
) -> JobInfo:
    errors = history.read(job.errors)
    return JobInfo(
        id=job.id,
        task=job.task,
        queue=job.queue,
        key=job.key or None,
        unique_key=job.unique_key,
        priority=-job.rank,
        arguments=_json(job.arguments, {}),
        state=State(job.state),
        phase=Phase(job.phase).name.lower(),
        attempts=_attempts(job, errors, has_steps=bool(its_steps)),
        crashes=job.crashes,
        parent_id=job.parent_id,
        progress=read_progress(job.progress),
        result=_json(job.result, None),
        errors=errors,
        created_at=moment(job.created_at),
        run_at=moment(job.run_at),
        started_at=moment(job.started_at),
        finished_at=moment(job.finished_at),
        steps=its_steps,
        unread_signals=signals,
        depends_on=needs,
        headers=_json(job.headers or "{}", {}),
        tags=read_tags(job.tags),
        timeout=job.timeout,
        expires_at=moment(job.expires_at),
        worker_id=None if job.token is None else worker_of(job.token),
    )


def _attempts(job: _Row, errors: list[ErrorInfo], *, has_steps: bool) -> int:
    """Only failures are stored. The latest attempt is one more, unless it is among them."""
    if job.state in (State.RUNNING, State.COMPLETED):
        return job.failures + 1
    if job.state == State.WAITING and not job.final_state:
        return job.failures + 1
    if job.final_state and job.started_at is not None:
        # A failure, and any other return to the queue, would have moved `run_at` past the start.
        was_last_started = job.started_at >= job.run_at
        cut_short = errors and errors[-1].type in _INTERRUPTIONS and not errors[-1].traceback
        return job.failures + 1 if cut_short and was_last_started else max(job.failures, 1)
    return max(job.failures, int(job.phase != Phase.RUN or has_steps))


def _json(text: str | bytes | None, otherwise: Any) -> Any:
    """A damaged job must still be listed, since its errors say what is wrong with it."""
    try:
        return otherwise if text is None else json.loads(text)
    except (ValueError, RecursionError):
        return otherwise


class Page(NamedTuple):
    ends: list[End]
    created_at: dict[int, float]
    covered: int  # How many jobs it tells of. It stops short where their results are large.


@reads_clock_itself
def ends(tx: Transaction, ids: Sequence[int]) -> Operation[Page]:
    """How the first of these jobs stand. One that is covered but left out does not exist."""
    first = next((yield from split_by_size(ids, _END_SIZE)), ())
    rows = yield _ENDS, {"ids": first}
    return Page([End._make(x[:-1]) for x in rows], {x[0]: x[-1] for x in rows}, len(first))


@reads_clock_itself
def children(
    tx: Transaction, parent: int, after: int, limit: int
) -> Operation[tuple[list[End], bool]]:
    """The next children after an id, and whether there may be more."""
    rows = yield _CHILDREN, {"parent": parent, "after": after, "limit": limit}
    count = count_fitting((size for _, size in rows), BATCH_BYTES)
    found = (yield _ENDS, {"ids": [child for child, _ in rows[:count]]}) if rows else ()
    return [End._make(x[:-1]) for x in found], count < len(rows) or len(rows) == limit


@reads_clock_itself
def count_unfinished(tx: Transaction) -> Operation[int]:
    return int((yield _UNFINISHED, {})[0][0])
