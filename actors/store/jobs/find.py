"""Reading jobs."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from actors.model import history
from actors.model.records import JobInfo, SignalInfo, StepInfo, moment
from actors.model.states import FINISHED, Phase, State
from actors.model.work import BATCH_BYTES
from actors.store.schema.indexes import PARKED
from actors.store.schema.stored_json import read_progress
from actors.store.sql.operation import Operation, count_fitting, reads_clock_itself, together
from actors.store.transaction import STATES, Transaction
from actors.store.workflows import steps, unread

_INFO = """
    SELECT id, task, queue, key, unique_key, rank, {arguments}, state, phase, failures, crashes,
        parent_id, progress, CASE WHEN state = 'completed' THEN result END, errors,
        created_at, run_at, started_at, finished_at
    FROM actors_jobs WHERE id IN :ids ORDER BY id DESC"""
_ENDS = """
    SELECT id, state, task, CASE WHEN state = 'completed' THEN result END,
        CASE WHEN state = 'dead' OR state = 'cancelled' THEN errors END
    FROM actors_jobs WHERE id IN :ids ORDER BY id"""
_END_SIZE = "CASE WHEN finished_at IS NULL THEN 0 ELSE {end_size} END"
_END_SIZES = f"SELECT id, {_END_SIZE} FROM actors_jobs WHERE id IN :ids"
_INFO_SIZES = "SELECT id, {payload_size} + {end_size} FROM actors_jobs WHERE id IN :ids"
_CHILDREN = f"""
    SELECT id, {_END_SIZE} FROM actors_jobs INDEXED BY actors_children
    WHERE parent_id = :parent AND {{place}} > :after
        AND {{place}} >= (SELECT first_child FROM actors_jobs WHERE id = :parent)
    ORDER BY {{place}} LIMIT :limit"""
_UNFINISHED = f"""
    SELECT coalesce(sum({" + ".join(state for state in STATES if state not in FINISHED)}), 0)
    FROM actors_counts"""


class Filter(NamedTuple):
    state: str | None = None
    task: str | None = None
    queue: str | None = None
    key: str | None = None
    parent_id: int | None = None
    undecided: bool = False  # Whether to leave out jobs whose end is decided.


class End(NamedTuple):
    """How a job stands, with its result or errors if it has ended."""

    id: int
    state: str
    task: str
    result: str | None
    errors: str | None


@reads_clock_itself
def find_ids(
    tx: Transaction, match: Filter, limit: int, before: int, among: Collection[str] = STATES
) -> Operation[list[int]]:
    """The newest matching jobs below an id, among those in certain states."""
    given = {name: value for name, value in match._asdict().items() if value is not None}
    undecided = given.pop("undecided")
    states = [state for state in STATES if state in among and match.state in (None, state)]
    # The counts tell at once when a scan of every job would find nothing.
    lane = [f"{name} = :{name}" for name in ("queue", "task") if name in given]
    counted = f"SELECT sum({' + '.join(['0', *states])}) FROM actors_counts"
    [(matching,)] = yield f"{counted} WHERE {' AND '.join(['true', *lane])}", given
    if not matching:
        return []

    conditions = [f"{name} = :{name}" for name in given if name != "state"]
    if undecided:
        conditions.append("verdict IS NULL")
    if len(states) < len(STATES):
        conditions.append("(" + " OR ".join(f"state = '{state}'" for state in states) + ")")
    order = "{place}"
    if match.parent_id is not None:
        pass
    elif match.state and f"'{match.state}'" in PARKED:
        conditions.append(PARKED)
    elif match.state in (State.RUNNING, State.SCHEDULED) and matching < 20 * limit + 5000:
        order = "(id + 0)"  # Sort the few from their own index, rather than look for them by id.
    else:
        order = "id"
    where = " AND ".join([f"{order} < :before", *conditions])
    statement = f"SELECT id FROM actors_jobs WHERE {where} ORDER BY {order} DESC LIMIT :limit"
    return [each for (each,) in (yield statement, {**given, "before": before, "limit": limit})]


@reads_clock_itself
def find(tx: Transaction, match: Filter, limit: int, before: int) -> Operation[list[JobInfo]]:
    return (yield from describe(tx, (yield from find_ids(tx, match, limit, before))))


@reads_clock_itself
def find_page(
    tx: Transaction, match: Filter, limit: int, before: int
) -> Operation[tuple[list[JobInfo], bool]]:
    """`find`, stopping short where the jobs are large. Also says whether there may be more."""
    if not (ids := (yield from find_ids(tx, match, limit, before))):
        return [], False
    sizes = dict((yield _INFO_SIZES, {"ids": ids}))
    count = count_fitting((sizes[each] for each in ids), BATCH_BYTES)
    return (yield from _read_infos(ids[:count])), count < len(ids) or len(ids) == limit


@reads_clock_itself
def describe(tx: Transaction, ids: Sequence[int]) -> Operation[list[JobInfo]]:
    """Those of these jobs that exist, in statements of a bounded size. Give the newest first."""
    sizes = dict((yield _INFO_SIZES, {"ids": ids})) if len(ids) > 1 else {}
    infos: list[JobInfo] = []
    while ids:
        count = count_fitting((sizes.get(each, 0) for each in ids), BATCH_BYTES)
        infos += yield from _read_infos(ids[:count])
        ids = ids[count:]
    return infos


def _read_infos(ids: Sequence[int]) -> Operation[list[JobInfo]]:
    def read_rows() -> Operation[Any]:
        return (yield _INFO, {"ids": ids})

    reads = read_rows(), steps.describe(ids), unread.describe(ids)
    rows, steps_of, signals_of = yield from together(*reads)
    return [_info(row, steps_of[row[0]], signals_of[row[0]]) for row in rows]


def _info(row: Sequence[Any], its_steps: list[StepInfo], signals: list[SignalInfo]) -> JobInfo:
    (job, task, queue, key, unique_key, rank, arguments, state, phase, failures, crashes) = row[:11]
    parent_id, report, result, errors, created_at, run_at, started_at, finished_at = row[11:]
    # Failures are counted as they happen; an attempt that runs or has returned is one more.
    attempts = failures + (state in (State.RUNNING, State.COMPLETED))
    return JobInfo(
        job,
        task,
        queue,
        key or None,
        unique_key,
        -rank,
        _json(arguments, {}),
        State(state),
        Phase(phase).name.lower(),
        max(attempts, int(phase != Phase.RUN or bool(its_steps))),
        crashes,
        parent_id,
        read_progress(report),
        _json(result, None),
        history.read(errors),
        moment(created_at),
        moment(run_at),
        moment(started_at),
        moment(finished_at),
        its_steps,
        signals,
    )


def _json(text: str | bytes | None, otherwise: Any) -> Any:
    """A damaged job must still be listed, since its errors say what is wrong with it."""
    try:
        return otherwise if text is None else json.loads(text)
    except (ValueError, RecursionError):
        return otherwise


class Page(NamedTuple):
    ends: list[End]
    covered: int  # How many jobs it tells of. It stops short where their results are large.


@reads_clock_itself
def ends(tx: Transaction, ids: Sequence[int]) -> Operation[Page]:
    """How the first of these jobs stand. One that is covered but left out does not exist."""
    sizes = dict((yield _END_SIZES, {"ids": ids})) if len(ids) > 1 else {}
    count = count_fitting((sizes.get(each, 0) for each in ids), BATCH_BYTES)
    return Page(list(map(End._make, (yield _ENDS, {"ids": ids[:count]}))), count)


@reads_clock_itself
def children(
    tx: Transaction, parent: int, after: int, limit: int
) -> Operation[tuple[list[End], bool]]:
    """The next children after an id, and whether there may be more."""
    rows = yield _CHILDREN, {"parent": parent, "after": after, "limit": limit}
    count = count_fitting((size for _, size in rows), BATCH_BYTES)
    found = (yield _ENDS, {"ids": [child for child, _ in rows[:count]]}) if rows else ()
    return list(map(End._make, found)), count < len(rows) or len(rows) == limit


@reads_clock_itself
def count_unfinished(tx: Transaction) -> Operation[int]:
    return int((yield _UNFINISHED, {})[0][0])
