"""Reading jobs."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from actors.model import history
from actors.model.records import JobInfo, moment
from actors.model.states import FINISHED, Phase, State
from actors.store.jobs import progress
from actors.store.schema.migrate import PARKED
from actors.store.sql.dialects import Operation
from actors.store.transaction import STATES, Transaction

_INFO = """
    SELECT id, task, queue, key, unique_key, rank, {arguments}, state, phase, failures, crashes,
        parent_id, progress, CASE WHEN state = 'completed' THEN result END, errors,
        created_at, run_at, started_at, finished_at
    FROM actors_jobs WHERE id IN :ids ORDER BY id DESC"""
_END = """
    id, state, task, CASE WHEN state = 'completed' THEN result END,
    CASE WHEN state = 'dead' OR state = 'cancelled' THEN errors END"""
_ENDS = f"SELECT {_END} FROM actors_jobs WHERE id IN :ids"
_CHILDREN = f"""
    SELECT {_END} FROM actors_jobs INDEXED BY actors_children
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


def find(tx: Transaction, match: Filter, limit: int, before: int) -> Operation[list[JobInfo]]:
    return (yield from describe(tx, (yield from find_ids(tx, match, limit, before))))


def describe(tx: Transaction, ids: Sequence[int]) -> Operation[list[JobInfo]]:
    return [_info(*row) for row in (yield _INFO, {"ids": ids})] if ids else []


def _info(*row: Any) -> JobInfo:
    (job, task, queue, key, unique_key, rank, arguments, state, phase, failures, crashes) = row[:11]
    parent_id, report, result, errors, *times = row[11:]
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
        max(attempts, int(phase != Phase.RUN)),
        crashes,
        parent_id,
        progress.read(report),
        _json(result, None),
        history.read(errors),
        *map(moment, times),
    )


def _json(text: str | bytes | None, otherwise: Any) -> Any:
    """A damaged job must still be listed, since its errors say what is wrong with it."""
    try:
        return otherwise if text is None else json.loads(text)
    except (ValueError, RecursionError):
        return otherwise


def ends(tx: Transaction, ids: Collection[int]) -> Operation[list[End]]:
    return [End(*row) for row in (yield _ENDS, {"ids": ids})]


def children(tx: Transaction, parent: int, after: int, limit: int) -> Operation[list[End]]:
    page = {"parent": parent, "after": after, "limit": limit}
    return [End(*row) for row in (yield _CHILDREN, page)]


def count_unfinished(tx: Transaction) -> Operation[int]:
    return int((yield _UNFINISHED, {})[0][0])
