"""Reading and writing the rows of `actors_steps`. Whoever writes one holds its job's row."""

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from actors.model.steps import Blame, StepKey, StepKind, StepRow, StepState
from actors.store.sql.operation import Operation, chunks
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction

_COLUMNS = " ".join(StepRow._fields)
SELECT = f"SELECT {', '.join(StepRow._fields)} FROM actors_steps"
SELECT_OUTLINE = SELECT.replace(" value, error,", " NULL, NULL,")  # Those may be large.
_BY_KEY = "job_id = :job_id AND phase = :phase AND name = :name AND turn = :turn"

OF_JOBS = f"{SELECT} WHERE job_id IN :ids"
_ONE = f"{SELECT} WHERE {_BY_KEY}"
_AWAITED = f"{SELECT} INDEXED BY actors_steps_awaited WHERE job_id IN :ids AND state = 'awaited'"

# Most rows are the results of new steps, which have few columns of their own.
_RESULT_COLUMNS = "job_id phase name turn ordinal value place begun_after bystanders"
_ADD_RESULTS = """
    INSERT INTO actors_steps (kind, state, began_at, ended_at, {names})
    SELECT 'step', 'done', {now}, {now}, {names} FROM {rows} WHERE true ON CONFLICT DO NOTHING"""
_TIMES = {
    "began_at": "coalesce(began_at, {now})",
    "ended_at": "CASE WHEN state <> 'open' THEN coalesce(ended_at, {now}) END",
}
# The rest are a call's children, which only the store keeps count of.
_CHANGEABLE = """
    state ended_at signal value error failed_tries place begun_after bystanders timeouts acted
    blame"""
_WRITE = f"""
    INSERT INTO actors_steps AS s ({", ".join(StepRow._fields)})
    SELECT {", ".join(_TIMES.get(name, name) for name in StepRow._fields)} FROM {{rows}} WHERE true
    ON CONFLICT (job_id, phase, name, turn) DO UPDATE SET
        due_at = coalesce(excluded.due_at, s.due_at),
        {", ".join(f"{name} = excluded.{name}" for name in _CHANGEABLE.split())}"""
# What a cancel interrupted is kept: a result, a time, or children.
_UNDO_CANCEL = f"""
    UPDATE actors_steps SET state = CASE WHEN value IS NULL THEN 'open' ELSE 'done' END,
        ended_at = CASE WHEN value IS NOT NULL THEN ended_at END,
        place = NULL, timeouts = NULL, acted = 0
    WHERE {_BY_KEY} AND state = 'cancelled'
        AND (value IS NOT NULL OR due_at IS NOT NULL OR child_ids IS NOT NULL)"""
_DELETE_FAILED = f"DELETE FROM actors_steps WHERE {_BY_KEY} AND state IN ('failed', 'cancelled')"
_START_AWAITING = f"UPDATE actors_steps SET state = 'awaited' WHERE {_BY_KEY} AND state = 'open'"
_STOP_AWAITING = """
    UPDATE actors_steps INDEXED BY actors_steps_awaited SET state = 'open'
    WHERE job_id IN :ids AND state = 'awaited'"""
_CALLS = """
    SELECT job_id, first_child, last_child, children_left FROM actors_steps
    INDEXED BY actors_steps_calls
    WHERE job_id IN :ids AND last_child >= :low AND first_child <= :high ORDER BY last_child"""
_SET_CHILDREN_LEFT = """
    UPDATE actors_steps SET children_left = :children_left, children_ended_at = {now}
    WHERE job_id = :job_id AND last_child = :last_child"""

_result_columns = attrgetter(*_RESULT_COLUMNS.split())


class OpenCall(NamedTuple):
    """As much of a call as counting its children takes."""

    job_id: int
    first_child: int
    last_child: int
    children_left: int


def read(keys: Sequence[tuple[int, StepKey]]) -> Operation[list[StepRow | None]]:
    replies = yield [(_ONE, _by_key(job_id, key)) for job_id, key in keys]
    return [StepRow._make(rows[0]) if rows else None for rows in replies]


def read_awaited(job_ids: Collection[int]) -> Operation[list[StepRow]]:
    return list(map(StepRow._make, (yield _AWAITED, {"ids": job_ids})))


def write(tx: Transaction, rows: Iterable[StepRow]) -> None:
    """Add these entries, or record how they now stand."""
    results, others, step, done = [], [], StepKind.STEP.value, StepState.DONE.value
    for row in rows:
        is_plain_result = row.kind == step and row.state == done
        if is_plain_result and row.began_at is None and not row.blame:
            results.append(_result_columns(row))
        else:
            others.append(row)
    for statement, columns, some in (
        (_ADD_RESULTS, _RESULT_COLUMNS, results),
        (_WRITE, _COLUMNS, others),
    ):
        for chunk in chunks(some):
            tx.defer(statement, {"rows": Rows.of(columns, chunk), "now": tx.now_if_known})


def forget(tx: Transaction, job_id: int, keys: Iterable[StepKey]) -> None:
    """Take back these errors and cancels, so that their entries run again."""
    for key in keys:
        tx.defer(_UNDO_CANCEL, _by_key(job_id, key))
        tx.defer(_DELETE_FAILED, _by_key(job_id, key))


def update(tx: Transaction, job_id: int, key: StepKey, **columns: object) -> None:
    assignments = ", ".join(f"{name} = :{name}" for name in columns)
    statement = f"UPDATE actors_steps SET {assignments} WHERE {_BY_KEY}"
    tx.defer(statement, _by_key(job_id, key) | columns)


def blame(tx: Transaction, job_id: int, blamed: Mapping[StepKey, Blame]) -> None:
    for key, how in blamed.items():
        update(tx, job_id, key, blame=how.value)


def start_awaiting(tx: Transaction, keys: Iterable[tuple[int, StepKey]]) -> None:
    for job_id, key in keys:
        tx.defer(_START_AWAITING, _by_key(job_id, key))


def stop_awaiting(tx: Transaction, job_ids: Collection[int]) -> None:
    if job_ids:
        tx.defer(_STOP_AWAITING, {"ids": job_ids})


def _by_key(job_id: int, key: StepKey) -> dict[str, object]:
    return {"job_id": job_id, **key._asdict()}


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
        counted = call._replace(children_left=children_left)._asdict()
        tx.defer(_SET_CHILDREN_LEFT, counted | {"now": tx.now_if_known})
    return {call.job_id for call, children_left in left.items() if not children_left}
