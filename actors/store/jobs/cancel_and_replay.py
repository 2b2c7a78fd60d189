"""What users do to stored jobs: cancel and replay them."""

from collections.abc import Sequence
from typing import NamedTuple

from actors.model.errors import ActorsError, ConfigError, DuplicateJob
from actors.model.history import Failure
from actors.model.states import FAILED, FINISHED, Phase, State
from actors.store.jobs import dependencies
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.jobs.unique_keys import find_holders
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_OPEN_EDGES = "SELECT job_id, needs, strict FROM actors_edges WHERE job_id IN :ids AND met = 0"
_KEYS = "SELECT id, task, key, unique_key FROM actors_jobs WHERE id IN :ids AND unique_key <> ''"
_CANCELLED = "SELECT id, state FROM actors_jobs WHERE id IN :ids AND verdict = 'cancelled'"
_START_AFRESH = """
    UPDATE actors_jobs SET progress = NULL, started_at = NULL
    WHERE id IN :ids AND started_at IS NOT NULL"""
_BY_REQUEST = Failure("Cancelled", "it was cancelled on request")

# For each job that exists: whether it was changed, or why it cannot be.
Report = dict[int, bool | ActorsError]


def cancel(tx: Transaction, ids: Sequence[int], state: str | None = None) -> Operation[Report]:
    """Cancel these jobs, or those of them that are still in `state`."""
    transitions = Transitions(tx)
    jobs = [job for job in (yield from transitions.load(ids)) if state in (None, job.state)]
    report: Report = {
        job.id: transitions.request_end(job, State.CANCELLED, _BY_REQUEST) for job in jobs
    }
    yield from transitions.conclude()
    return report


class Reached(NamedTuple):
    jobs: int
    stopping: list[int]  # Those whose end could only be asked for so far.


def cancel_listed(tx: Transaction, ids: Sequence[int], state: str | None) -> Operation[Reached]:
    """`cancel`, counting too the jobs that an earlier batch's cancel has reached."""
    yield from cancel(tx, ids, state)
    rows = yield _CANCELLED, {"ids": ids}
    return Reached(len(rows), [job_id for job_id, now_in in rows if now_in != State.CANCELLED])


def find_ties(
    tx: Transaction, ids: Sequence[int]
) -> Operation[tuple[dict[int, tuple[str, ...]], list[tuple[int, int]]]]:
    """The unique keys of these jobs, and what each still has to wait for."""
    keys = {job_id: tuple(key) for job_id, *key in (yield _KEYS, {"ids": ids})}
    return keys, [(job_id, need) for job_id, need, _ in (yield _OPEN_EDGES, {"ids": ids})]


def replay(tx: Transaction, ids: Sequence[int]) -> Operation[Report]:
    transitions = Transitions(tx)
    jobs = yield from transitions.load(sorted(ids))
    report: Report = {job.id: job.state in FAILED for job in jobs}
    jobs = [job for job in jobs if job.state in FAILED]
    parent_ids = {each for job in jobs for each in (job.parent_id, job.root_id) if each}
    parents = {job.id: job for job in (yield from transitions.load(parent_ids, roots_locked=True))}
    keys = [(job.task, job.key, job.unique_key) for job in jobs if job.unique_key]
    holders = {key: holder.id for key, holder in (yield from find_holders(keys)).items()}

    for job in jobs:
        if job.parent_id and not _takes_back(parents, job):
            report[job.id] = ConfigError(
                f"job {job.id} cannot run again by itself, since its parent has moved on; "
                f"replay job {job.parent_id}"
            )
        elif job.unique_key:
            holder = holders.setdefault((job.task, job.key, job.unique_key), job.id)
            if holder != job.id:
                report[job.id] = DuplicateJob(
                    f"job {job.id} cannot be replayed: "
                    f"job {holder} now holds its unique key {job.unique_key!r}"
                )

    blocked = yield from _check_dependencies(transitions, report)
    for job in jobs:
        if report[job.id] is True:
            _revive(
                transitions,
                job,
                parents.get(job.parent_id or 0),
                blocked=job.id in blocked,
            )
    yield _START_AFRESH, {"ids": [job_id for job_id, replays in report.items() if replays is True]}
    yield from transitions.conclude()
    return report


def _takes_back(above: dict[int, JobRow], child: JobRow) -> bool:
    parent, root = above.get(child.parent_id or 0), above.get(child.root_id or 0)
    if parent is None or parent.first_child is None or child.id < parent.first_child:
        return False
    if parent.state == State.COMPLETED:
        # Under a parent that has ended, it would be out of reach of an ancestor's cancel.
        return root is not None and root.state == State.COMPLETED
    return parent.state == State.WAITING and not parent.final_state


def _check_dependencies(transitions: Transitions, report: Report) -> Operation[set[int]]:
    """Refuse jobs that would wait for a failed one. Returns those that have to wait."""
    edges = yield (
        _OPEN_EDGES,
        {"ids": [job_id for job_id, replays in report.items() if replays is True]},
    )
    states = yield from dependencies.states_of({need for _, need, _ in edges}, lock=True)
    dependents: dict[int, list[int]] = {}
    for job_id, need, strict in edges:
        if strict:
            dependents.setdefault(need, []).append(job_id)
    failed = [
        need
        for need in dependents
        if states.get(need, State.DEAD) in FAILED and report.get(need) is not True
    ]
    while failed:
        need = failed.pop()
        for job_id in dependents.get(need, ()):
            if report[job_id] is True:
                report[job_id] = ConfigError(
                    f"job {job_id} cannot be replayed: it depends on job {need}, "
                    f"which is {states.get(need, 'gone')}"
                )
                failed.append(job_id)
    for _, need, _ in edges:
        if states.get(need, State.DEAD) in FINISHED and report.get(need) is not True:
            transitions.resolve(need, states.get(need, "gone"))
    return {job_id for job_id, _, _ in edges}


def _revive(transitions: Transitions, job: JobRow, parent: JobRow | None, *, blocked: bool) -> None:
    # Only a finalize step that failed by itself, and has all its children, picks up where it was.
    gathered = job.phase == Phase.FINALIZE and job.children_failed == 0
    if not (gathered and job.state == State.DEAD):
        job.phase = Phase.RUN.value
        job.first_child = job.children = job.children_left = job.children_failed = None
    job.final_state = job.finished_at = None
    job.failures = job.crashes = job.superseded = 0
    job.run_at = transitions.tx.now
    if blocked:
        transitions.move(job, State.BLOCKED)
    else:
        transitions.release(job)
    if parent and parent.children_left:
        parent.children_left += 1
        if not job.optional:
            parent.children_failed = (parent.children_failed or 1) - 1
        transitions.touch(parent)
