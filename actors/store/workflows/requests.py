"""What running workflows ask of the store. The requests of many jobs share one transaction.

Every write is fenced by its attempt's token, and can be made twice with no harm.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from actors.model.errors import PayloadError
from actors.model.states import State
from actors.model.steps import MAX_STEPS_BYTES, Step, StepKind, StepState
from actors.model.work import DuplicateId, NewJob
from actors.store.jobs import find
from actors.store.jobs.children import can_be_refused, enqueue_children
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.sql.operation import Operation, reads_clock_itself, repeatable
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction
from actors.store.workflows import steps, waits

_PAGE = 5000

# The lock keeps a rescuer from handing the job on before these steps are there to be read.
_STILL_HELD = """
    SELECT r.id, r.token FROM {rows}
    WHERE r.token = (SELECT j.token FROM actors_jobs j WHERE j.id = r.id {share})"""
_CANCELLED = "SELECT id FROM actors_jobs WHERE id IN :ids AND verdict IS NOT NULL"


class Load(NamedTuple):
    """Answered with all of the job's steps."""

    job_id: int


class Save(NamedTuple):
    """Store the result of a step, or a change to a wait that has ended."""

    token: int
    step: Step


class Check(NamedTuple):
    """Begin a wait unless it is stored, and end it if it is over."""

    token: int
    step: Step
    seconds: float | None = None  # From its beginning until it is due.
    children: Sequence[NewJob] = ()


Request = Load | Save | Check


@repeatable
@reads_clock_itself
def advance(tx: Transaction, requests: Sequence[Request]) -> Operation[list[Any]]:
    """A write is answered with its step as it now stands, or None if the attempt is superseded."""
    writes = [each for each in requests if not isinstance(each, Load)]
    transitions = Transitions(tx)
    callers = sorted({x.step.job_id for x in writes if isinstance(x, Check) and x.children})
    parents = {job.id: job for job in (yield from transitions.load(callers))}
    writes = yield from _still_held(tx, writes)

    saved = [each.step for each in writes if isinstance(each, Save)]
    if results := [step for step in saved if step.kind == StepKind.STEP]:
        steps.add_results(tx, results)
    steps.write(tx, [step for step in saved if step.kind != StepKind.STEP])
    answers: dict[int, Any] = {id(each): each.step for each in writes}
    if checks := [each for each in writes if isinstance(each, Check)]:
        checked = yield from _check(transitions, checks, parents)
        answers.update(zip(map(id, checks), checked, strict=True))
    if loads := [each for each in requests if isinstance(each, Load)]:
        stored = _load(tx, {each.job_id for each in loads})
        answers.update((id(each), stored[each.job_id]) for each in loads)
    return [answers.get(id(each)) for each in requests]


def _still_held(tx: Transaction, writes: list[Save | Check]) -> Operation[list[Save | Check]]:
    if not writes:
        return []
    attempts = sorted({(each.step.job_id, each.token) for each in writes})
    parameters = {"rows": Rows.of("id token", attempts)}
    if (fewer := (yield from tx.expect(_STILL_HELD, parameters, len(attempts)))) is None:
        return writes
    held = {(job, token) for job, token in fewer}
    return [each for each in writes if (each.step.job_id, each.token) in held]


def _load(tx: Transaction, job_ids: set[int]) -> dict[int, list[Step]]:
    """The lists are filled in by the reply to the commit."""
    stored: dict[int, list[Step]] = defaultdict(list)

    def on_rows(rows: Sequence[Any]) -> None:
        for step in map(Step._make, rows):
            stored[step.job_id].append(step)

    tx.defer(steps.OF_JOBS, {"ids": job_ids}, on_rows)
    return stored


def _check(
    transitions: Transitions, checks: list[Check], parents: dict[int, JobRow]
) -> Operation[list[Step]]:
    tx = transitions.tx
    stored = yield from steps.read([(each.step.job_id, each.step.key) for each in checks])
    new = [check for check, step in zip(checks, stored, strict=True) if step is None]
    begun = [_begin(tx, check) for check in new if not check.children]
    # A job that is being cancelled gets no more children. It waits, and so ends.
    calls = [x for x in new if x.children and not parents[x.step.job_id].final_state]
    for group in [[x] for x in calls if can_be_refused(x.children)]:
        begun += yield from _store_calls(transitions, group, parents)
    if group := [x for x in calls if not can_be_refused(x.children)]:
        begun += yield from _store_calls(transitions, group, parents)
    steps.write(tx, begun)

    now = {(step.job_id, step.key): step for step in (*filter(None, stored), *begun)}
    still_open = [step for step in now.values() if step.is_open]
    ended = yield from waits.find_ended(tx, still_open)
    if over := [step for step in still_open if step.children_left == 0]:
        # A cancel of the job is what ended these children. A replay is to run them again.
        cancelled = {job for (job,) in (yield _CANCELLED, {"ids": {x.job_id for x in over}})}
        for step in over:
            if step.job_id not in cancelled:
                ended.append(waits.Ended((yield from _gather(tx, step)), tx.now))
    waits.record(tx, ended)
    now.update(((each.step.job_id, each.step.key), each.step) for each in ended)
    yield from transitions.conclude()
    return [now.get((each.step.job_id, each.step.key), each.step) for each in checks]


def _begin(tx: Transaction, check: Check) -> Step:
    due_at = check.step.due_at if check.seconds is None else tx.now + check.seconds
    return check.step._replace(began_at=tx.now, due_at=due_at)


def _store_calls(
    transitions: Transitions, calls: list[Check], parents: dict[int, JobRow]
) -> Operation[list[Step]]:
    tx, begun = transitions.tx, []
    families = [(parents[call.step.job_id], call.children) for call in calls]
    for call, ids in zip(calls, (yield from enqueue_children(transitions, families)), strict=True):
        begun.append(
            _begin(tx, call)._replace(
                child_ids=json.dumps(list(map(int, ids))),
                first_child=int(min(ids)),
                last_child=int(max(ids)),
                children_left=sum(not isinstance(each, DuplicateId) for each in ids),
            )
        )
    return begun


def _gather(tx: Transaction, call: Step) -> Operation[Step]:
    """Copy the children's results into their call, or else the first failure among them."""
    ids: list[int] = json.loads(call.child_ids or "[]")
    ends: list[find.End] = []
    size = 0
    while len(ends) < len(ids) and size <= MAX_STEPS_BYTES:
        some = ids[len(ends) : len(ends) + _PAGE]
        page = yield from find.ends(tx, some)
        by_id = {end.id: end for end in page.ends}
        if gone := [each for each in some[: page.covered] if each not in by_id]:
            raise PayloadError(f"its child, job {gone[0]}, has been deleted")
        found = [by_id[each] for each in some[: page.covered]]
        if failed := [end for end in found if end.state != State.COMPLETED]:
            ends, size = failed[:1], 0
            break
        ends += found
        size += sum(len(end.result or "") for end in found)
    if size > MAX_STEPS_BYTES:
        raise PayloadError(f"its results take more than the {MAX_STEPS_BYTES:,} bytes of a job")
    value = json.dumps(ends, separators=(",", ":"))
    return call._replace(state=StepState.DONE.value, ended_at=tx.now, value=value)
