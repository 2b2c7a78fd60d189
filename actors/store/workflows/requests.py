"""What running workflows ask of the store. The requests of many jobs share one transaction."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from actors.model import history
from actors.model.errors import PayloadError
from actors.model.states import State
from actors.model.steps import (
    MAX_STEPS_BYTES,
    Changes,
    StepKey,
    StepKind,
    StepRow,
    StepState,
)
from actors.model.work import DuplicateId, NewJob, Pause, Report
from actors.store.jobs import find, reports
from actors.store.jobs.children import can_be_refused, enqueue_children
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.journal import changes, steps
from actors.store.limits import reading
from actors.store.sql.operation import Operation, reads_clock_itself, repeatable
from actors.store.transaction import Transaction
from actors.store.workflows import waits
from actors.store.workflows.waits import Over

_PAGE = 5000

_OPEN = "INDEXED BY actors_steps_open WHERE job_id IN :ids AND state = 'open'"
_MAY_BE_OVER = f"""
    {steps.SELECT} {_OPEN} AND (kind = 'receive' OR children_left = 0 OR due_at <= {{now}})"""
_CANCELLED = "SELECT id FROM actors_jobs WHERE id IN :ids AND verdict IS NOT NULL AND phase < 2"
_FIRST_UNFINISHED = """
    SELECT id FROM actors_jobs INDEXED BY actors_children
    WHERE parent_id = :parent AND {place} >= :first AND finished_at IS NULL
    ORDER BY {place} LIMIT 1"""


class Begin(NamedTuple):
    """A wait to store, unless it is stored already."""

    row: StepRow
    seconds: float | None = None  # From now until it is due.
    children: Sequence[NewJob] = ()


class Request(NamedTuple):
    """It can be made twice with no harm."""

    job_id: int
    token: int
    changes: Changes = Changes()
    begins: Sequence[Begin] = ()
    loads: bool = False
    """Whether it asks for the whole history."""
    looks: bool = False
    """Whether it asks which waits are over."""
    holdups: Mapping[StepKey, bool] = {}
    """Entries that have begun, or ceased, to hold the run up. `why()` names them."""
    pauses: Sequence[Pause] = ()
    """What the failed tries of its steps have asked for."""
    report: Report | None = None
    """What its steps have emitted, which is stored no later than their results."""

    @property
    def writes(self) -> bool:
        return not self.loads or bool(self.changes.rows or self.changes.forgotten)

    def size(self) -> int:
        size = self.changes.size() + (self.report.size() if self.report else 0)
        for begin in self.begins:
            size += sum(len(child.arguments) for child in begin.children)
        return size


@dataclass(slots=True)
class Answer:
    rows: list[StepRow] = field(default_factory=list)
    """Those that were loaded or begun."""
    over: Sequence[Over] = ()
    is_cancelled: bool = False
    """Whether the job is, if the request looked."""


@repeatable
@reads_clock_itself
def advance(tx: Transaction, requests: Sequence[Request]) -> Operation[list[Answer | None]]:
    """None answers a write by an attempt that has been superseded."""
    if pauses := [pause for each in requests for pause in each.pauses]:
        yield from _hold(tx, pauses)  # First, since limits are locked before jobs.
    transitions = Transitions(tx)
    callers = sorted({x.job_id for x in requests for begin in x.begins if begin.children})
    parents = {job.id: job for job in (yield from transitions.load(callers))}
    if reported := [each.report for each in requests if each.report]:
        yield from reports.store(tx, reported)
    writers = {x[:2] for x in requests if x.writes}
    held = yield from changes.still_held(tx, writers)
    answers = [Answer() if not each.writes or each[:2] in held else None for each in requests]
    valid = [(each, answer) for each, answer in zip(requests, answers, strict=True) if answer]

    changes.store(tx, [(each.job_id, each.changes) for each, _ in valid])
    for each, _ in valid:
        for key, holds in each.holdups.items():
            steps.update(tx, each.job_id, key, holds_up=each.token if holds else None)
    if begins := [(begin, answer) for each, answer in valid for begin in each.begins]:
        rows = yield from _begin(transitions, [begin for begin, _ in begins], parents)
        for (_, answer), row in zip(begins, rows, strict=True):
            answer.rows.append(row)
        yield from transitions.conclude()
    if loading := [(each.job_id, answer) for each, answer in valid if each.loads]:
        _load(tx, loading)
    if looking := [(each.job_id, answer) for each, answer in valid if each.looks]:
        over, cancelled = yield from _look(tx, {job_id for job_id, _ in looking})
        for job_id, answer in looking:
            answer.over, answer.is_cancelled = over[job_id], job_id in cancelled
    return answers


class Watched(NamedTuple):
    over: list[Over]
    child_id: int | None  # One that is unfinished.
    now: float


def watch(
    tx: Transaction, job_id: int, keys: Collection[StepKey], first_child: int | None
) -> Operation[Watched]:
    """How these waits of a run that stays in memory stand."""
    over, _ = yield from _look(tx, [job_id], keys)
    among = {"parent": job_id, "first": first_child}
    children = (yield _FIRST_UNFINISHED, among) if first_child and not over[job_id] else ()
    return Watched(over[job_id], children[0][0] if children else None, tx.now)


def _hold(tx: Transaction, pauses: list[Pause]) -> Operation[None]:
    held = [(scope, each.seconds) for each in pauses for scope in each.scopes]
    limiters = yield from reading.lock_for_claims(tx, (), dict(held))
    for scope, seconds in held:
        limiters.limiter(scope).hold(tx.now + seconds)
    reading.save(tx, limiters)


def _load(tx: Transaction, loading: list[tuple[int, Answer]]) -> None:
    """The answers are filled in by the reply to the commit."""

    def on_rows(rows: Sequence[Any]) -> None:
        stored: dict[int, list[StepRow]] = defaultdict(list)
        for row in map(StepRow._make, rows):
            stored[row.job_id].append(row)
        for job_id, answer in loading:
            answer.rows += stored[job_id]

    tx.defer(steps.OF_JOBS, {"ids": {job_id for job_id, _ in loading}}, on_rows)


def _begin(
    transitions: Transitions, begins: list[Begin], parents: dict[int, JobRow]
) -> Operation[list[StepRow]]:
    tx = transitions.tx
    stored = yield from steps.read([(each.row.job_id, each.row.key) for each in begins])
    rows, new, calls = [], [], []
    for number, (begin, old) in enumerate(zip(begins, stored, strict=True)):
        due_at = begin.row.due_at if begin.seconds is None else tx.now + begin.seconds
        row = begin.row._replace(began_at=begin.row.began_at or tx.now, due_at=due_at)
        if old and (row.kind != StepKind.STEP or not old.is_open):  # A step may back off again.
            row = old
        elif not begin.children:
            new.append(number)
        # A job that is being cancelled gets no more children. It waits, and so ends.
        elif not parents[row.job_id].final_state:
            calls.append(number)
        rows.append(row)

    apart = [[number] for number in calls if can_be_refused(begins[number].children)]
    for group in (*apart, [number for number in calls if [number] not in apart]):
        families = [(parents[rows[number].job_id], begins[number].children) for number in group]
        by_call = yield from enqueue_children(transitions, families)
        for number, ids in zip(group, by_call, strict=True):
            rows[number] = rows[number]._replace(
                child_ids=json.dumps(list(map(int, ids))),
                first_child=int(min(ids)),
                last_child=int(max(ids)),
                children_left=sum(not isinstance(each, DuplicateId) for each in ids),
            )
    steps.write(tx, [rows[number] for number in (*new, *calls)])
    return rows


def _look(
    tx: Transaction, job_ids: Collection[int], keys: Collection[StepKey] | None = None
) -> Operation[tuple[dict[int, list[Over]], set[int]]]:
    """The waits of each job that are over, and the jobs that are cancelled."""
    among = {"ids": job_ids, "now": tx.now_if_known}
    rows, cancelled_rows = yield [(_MAY_BE_OVER, among), (_CANCELLED, among)]
    cancelled = {job for (job,) in cancelled_rows}
    # A cancel of the job is what ends its children. A replay is to run them again.
    open_rows = [row for row in map(StepRow._make, rows) if row.job_id not in cancelled]
    found = yield from waits.find_over(tx, [x for x in open_rows if keys is None or x.key in keys])
    calls = [x.row for x in found if x.row.child_ids and x.row.state == StepState.DONE]
    gathered = iter((yield from _gather(tx, calls)))
    over: dict[int, list[Over]] = defaultdict(list)
    for each in found:
        is_gathered = each.row.child_ids and each.row.state == StepState.DONE
        over[each.row.job_id].append(each._replace(row=next(gathered)) if is_gathered else each)
    return over, cancelled


def _gather(tx: Transaction, calls: list[StepRow]) -> Operation[list[StepRow]]:
    """The calls, each with a copy of how its children ended."""
    ids_of: list[list[int]] = [json.loads(call.child_ids or "") for call in calls]
    wanted = [(call, child) for call, ids in zip(calls, ids_of, strict=True) for child in ids]
    ends: dict[int, find.End] = {}
    sizes: dict[int, int] = defaultdict(int)
    done = 0
    while some := wanted[done : done + _PAGE]:
        page = yield from find.ends(tx, [child for _, child in some])
        ends |= {end.id: end._replace(errors=history.only_cause(end.errors)) for end in page.ends}
        for call, child in some[: page.covered]:
            if child not in ends:
                raise PayloadError(f"{call.label}: its child, job {child}, has been deleted")
            sizes[call.job_id] += len(ends[child].result or "") + len(ends[child].errors or "")
            if sizes[call.job_id] > MAX_STEPS_BYTES:
                raise PayloadError(
                    f"{call.label}: its results take more than the {MAX_STEPS_BYTES:,} bytes "
                    "of a job"
                )
        done += page.covered
    gathered = []
    for call, ids in zip(calls, ids_of, strict=True):
        own = [ends[child] for child in ids]
        has_failed = any(end.state != State.COMPLETED for end in own)
        state = StepState.FAILED if has_failed else StepState.DONE
        gathered.append(
            call._replace(state=state.value, value=json.dumps(own, separators=(",", ":")))
        )
    return gathered
