"""What users read of a workflow: its entries, and the signals that it has not received."""

import json
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from actors.model import history
from actors.model.records import ErrorInfo, SignalInfo, StepDetails, StepInfo, moment
from actors.model.states import Phase, State
from actors.model.steps import StepKind, StepRow, StepState, shown_name
from actors.model.work import BATCH_BYTES
from actors.store.journal import steps
from actors.store.sql.operation import Operation, count_fitting, reads_clock_itself
from actors.store.transaction import Transaction

_INFO = """
    SELECT job_id, name, kind, began_at, due_at, ended_at, state, CASE WHEN ended_at IS NULL
        THEN (SELECT j.finished_at FROM actors_jobs j WHERE j.id = job_id) END FROM actors_steps
    WHERE job_id IN :ids ORDER BY job_id, ordinal"""
_UNREAD = """
    SELECT job_id, name, count(*), min(stored_at) FROM actors_signals
    INDEXED BY actors_signals_by_name
    WHERE job_id IN :ids AND taken = 0 GROUP BY job_id, name ORDER BY min(id)"""
_JOBS_END = "SELECT finished_at FROM actors_jobs WHERE id = :id"
_SIZES = """
    SELECT ordinal, coalesce(length(value), 0) + coalesce(length(error), 0) FROM actors_steps
    WHERE job_id = :id AND ordinal > :after ORDER BY ordinal LIMIT :limit"""
_PAGE = f"{steps.SELECT} WHERE job_id = :id AND ordinal BETWEEN :first AND :last ORDER BY ordinal"

_SHOWN_STATES = {StepState.AWAITED: "open", StepState.REFUSED: "failed"}


def describe(job_ids: Collection[int]) -> Operation[dict[int, list[StepInfo]]]:
    infos: dict[int, list[StepInfo]] = defaultdict(list)
    for job_id, *columns in (yield _INFO, {"ids": job_ids}):
        infos[job_id].append(StepInfo(**_facts(*columns)))
    return infos


def describe_unread(job_ids: Collection[int]) -> Operation[dict[int, list[SignalInfo]]]:
    infos: dict[int, list[SignalInfo]] = defaultdict(list)
    for job_id, name, count, sent_at in (yield _UNREAD, {"ids": job_ids}):
        infos[job_id].append(SignalInfo(name, count, moment(sent_at)))
    return infos


@reads_clock_itself
def read_page(
    tx: Transaction, job_id: int, after: int, limit: int
) -> Operation[list[StepDetails] | None]:
    """It stops short where results are large. None if there is no such job."""
    wanted = {"id": job_id, "after": after, "limit": limit}
    job, sizes = yield [(_JOBS_END, wanted), (_SIZES, wanted)]
    if not sizes:
        return [] if job else None
    last = sizes[count_fitting((size for _, size in sizes), BATCH_BYTES) - 1][0]
    rows = yield _PAGE, {"id": job_id, "first": sizes[0][0], "last": last}
    return [_details(row, job[0][0]) for row in map(StepRow._make, rows)]


def _facts(
    name: str, kind: str, began_at: Any, due_at: Any, ended_at: Any, state: Any, jobs_end: Any
) -> dict[str, Any]:
    if ended_at is None and jobs_end is not None:  # Its row stays open, for a replay.
        ended_at, state = jobs_end, StepState.CANCELLED.value
    return {
        "name": shown_name(kind, name),
        "kind": StepKind(kind),
        "at": moment(began_at),
        "due_at": moment(due_at),
        "ended_at": moment(ended_at),
        "state": _SHOWN_STATES.get(state, state),
    }


def _details(row: StepRow, jobs_end: float | None) -> StepDetails:
    facts = _facts(row.name, row.kind, row.began_at, row.due_at, row.ended_at, row.state, jobs_end)
    children = json.loads(row.child_ids or "[]")
    return StepDetails(
        **facts, number=row.ordinal, result=_result(row), error=_error(row), children=children
    )


def _result(row: StepRow) -> Any:
    if row.value is None or row.state == StepState.CANCELLED:
        return None
    value = json.loads(row.value)
    if row.kind == StepKind.ON_ABORT:
        return {"task": value["options"]["task"], "arguments": json.loads(value["arguments"])}
    if row.kind != StepKind.CALL:
        return value
    results = [json.loads(result or "null") for _, _, _, result, *_ in value]
    return results if len(results) > 1 else results[0]


def _error(row: StepRow) -> ErrorInfo | None:
    if row.error:
        stored = json.loads(row.error)
        texts = stored["type"], stored["message"][: history.MAX_MESSAGE], stored["traceback"]
    elif row.state == StepState.REFUSED:
        texts = "PayloadError", "its signal did not fit its type", ""
    elif row.state != StepState.FAILED:
        return None
    elif row.value is None:
        texts = "TimeoutError", "it timed out", ""
    else:
        ends = json.loads(row.value)
        failures = (errors for _, state, _, _, errors, *_ in ends if state != State.COMPLETED)
        return history.cause_of_end(next(failures))
    at = moment(row.ended_at or row.began_at or 0.0)
    return ErrorInfo(*texts, max(row.failed_tries, 1), Phase(row.phase).name.lower(), at)
