"""Reading and writing the rows of `actors_steps`. Whoever writes one holds its job's row."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from actors.model.records import StepInfo, moment
from actors.model.steps import Step, StepKey, StepKind, StepState, shown_name
from actors.store.sql.operation import Operation
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_COLUMNS = " ".join(Step._fields)
_SELECT = f"SELECT {', '.join(Step._fields)} FROM actors_steps"
_BY_KEY = "job_id = :job_id AND phase = :phase AND name = :name AND turn = :turn"

OF_JOBS = f"{_SELECT} WHERE job_id IN :ids"
_ONE = f"{_SELECT} WHERE {_BY_KEY}"
_AWAITED = f"{_SELECT} INDEXED BY actors_steps_awaited WHERE job_id IN :ids AND state = 'awaited'"
_INFO = """
    SELECT job_id, name, kind, began_at, due_at, ended_at FROM actors_steps
    WHERE job_id IN :ids ORDER BY job_id, ordinal"""
_ADD_RESULTS = """
    INSERT INTO actors_steps (kind, state, began_at, ended_at, {names})
    SELECT 'step', 'done', {now}, {now}, {names} FROM {rows} WHERE true ON CONFLICT DO NOTHING"""
_WRITE = """
    INSERT INTO actors_steps ({names}) SELECT {names} FROM {rows} WHERE true
    ON CONFLICT (job_id, phase, name, turn) DO UPDATE SET state = excluded.state,
        ended_at = excluded.ended_at, signal = excluded.signal, value = excluded.value"""
_SET_STATE = f"UPDATE actors_steps SET state = :state WHERE {_BY_KEY}"
_STOP_AWAITING = """
    UPDATE actors_steps INDEXED BY actors_steps_awaited SET state = 'open'
    WHERE job_id IN :ids AND state = 'awaited'"""
_CALLS = """
    SELECT job_id, first_child, last_child, children_left FROM actors_steps
    INDEXED BY actors_steps_calls
    WHERE job_id IN :ids AND last_child >= :low AND first_child <= :high ORDER BY last_child"""
_SET_CHILDREN_LEFT = """
    UPDATE actors_steps SET children_left = :children_left
    WHERE job_id = :job_id AND last_child = :last_child"""

_result_columns = attrgetter("job_id", "phase", "name", "turn", "ordinal", "value")


class OpenCall(NamedTuple):
    """As much of a call as counting its children takes."""

    job_id: int
    first_child: int
    last_child: int
    children_left: int


def read(keys: Sequence[tuple[int, StepKey]]) -> Operation[list[Step | None]]:
    replies = yield [(_ONE, {"job_id": job_id, **key._asdict()}) for job_id, key in keys]
    return [Step._make(rows[0]) if rows else None for rows in replies]


def read_awaited(job_ids: Collection[int]) -> Operation[list[Step]]:
    return list(map(Step._make, (yield _AWAITED, {"ids": job_ids})))


def describe(job_ids: Collection[int]) -> Operation[dict[int, list[StepInfo]]]:
    infos: dict[int, list[StepInfo]] = defaultdict(list)
    for job_id, name, kind, *times in (yield _INFO, {"ids": job_ids}):
        infos[job_id].append(StepInfo(shown_name(kind, name), StepKind(kind), *map(moment, times)))
    return infos


def add_results(tx: Transaction, steps: Sequence[Step]) -> None:
    """Store steps whose functions have returned. One that is stored already stays as it is."""
    rows = Rows.of("job_id phase name turn ordinal value", list(map(_result_columns, steps)))
    tx.defer(_ADD_RESULTS, {"rows": rows, "now": tx.now_if_known})


def write(tx: Transaction, steps: Sequence[Step]) -> None:
    """Add these waits, or record how they have ended."""
    if steps:
        tx.defer(_WRITE, {"rows": Rows.of(_COLUMNS, steps)})


def set_state(tx: Transaction, job_id: int, keys: Iterable[StepKey], state: StepState) -> None:
    for key in keys:
        tx.defer(_SET_STATE, {"job_id": job_id, "state": state.value, **key._asdict()})


def stop_awaiting(tx: Transaction, job_ids: Collection[int]) -> None:
    if job_ids:
        tx.defer(_STOP_AWAITING, {"ids": job_ids})


def find_calls(parent_of: dict[int, int]) -> Operation[dict[int, OpenCall]]:
    """The call that made each of these children, unless it was dropped by a replay."""
    if not parent_of:
        return {}
    among = {"ids": set(parent_of.values()), "low": min(parent_of), "high": max(parent_of)}
    by_parent: dict[int, list[OpenCall]] = defaultdict(list)
    for call in map(OpenCall._make, (yield _CALLS, among)):
        by_parent[call.job_id].append(call)
    found = {}
    for child, parent in parent_of.items():
        # A job's calls are stored one after another, so their ranges of ids do not overlap.
        calls = by_parent[parent]
        place = bisect.bisect_left(calls, child, key=attrgetter("last_child"))
        if place < len(calls) and calls[place].first_child <= child:
            found[child] = calls[place]
    return found


def count_children(tx: Transaction, parent_of: dict[int, int], change: int) -> Operation[set[int]]:
    """Count called children out as they end, or in again. Gives the jobs with a call at zero."""
    left: dict[OpenCall, int] = {}
    for call in (yield from find_calls(parent_of)).values():
        left[call] = left.get(call, call.children_left) + change
    for call, children_left in left.items():
        tx.defer(_SET_CHILDREN_LEFT, call._replace(children_left=children_left)._asdict())
    return {call.job_id for call, children_left in left.items() if not children_left}
