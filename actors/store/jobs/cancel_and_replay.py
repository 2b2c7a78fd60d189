"""What users do to stored jobs: cancel and replay them."""

from collections.abc import Sequence

from actors.model.errors import ActorsError, ConfigError, DuplicateJob
from actors.model.history import Failure
from actors.model.states import FAILED, FINISHED, Phase, State
from actors.store.jobs import dependencies
from actors.store.jobs.enqueue import find_holders
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.sql.dialects import Operation
from actors.store.transaction import Transaction

_OPEN_EDGES = "SELECT job_id, needs, strict FROM actors_edges WHERE job_id IN :ids AND met = 0"
_KEYS = "SELECT id, task, key, unique_key FROM actors_jobs WHERE id IN :ids AND unique_key <> ''"
_CANCELLED = "SELECT count(*) FROM actors_jobs WHERE id IN :ids AND verdict = 'cancelled'"
_START_AFRESH = """
    UPDATE actors_jobs SET progress = NULL, started_at = NULL
    WHERE id IN :ids AND started_at IS NOT NULL"""
_BY_REQUEST = Failure("Cancelled", "it was cancelled on request")

# For each job that exists: whether it was changed, or why it cannot be.
Report = dict[int, bool | ActorsError]


def cancel(tx: Transaction, ids: Sequence[int], state: str | None = None) -> Operation[Report]:
    """Cancel these jobs, or those of them that are still in `state`."""
    transitions = Transitions(tx)
    job_rows = [
        job_row for job_row in (yield from transitions.load(ids)) if state in (None, job_row.state)
    ]
    report: Report = {
        job_row.id: transitions.request_end(job_row, State.CANCELLED, _BY_REQUEST)
        for job_row in job_rows
    }
    yield from transitions.conclude()
    return report


def cancel_listed(tx: Transaction, ids: Sequence[int], state: str | None) -> Operation[int]:
    """`cancel`, counting too the jobs that an earlier batch's cancel has reached."""
    yield from cancel(tx, ids, state)
    cancelled: int = (yield _CANCELLED, {"ids": ids})[0][0]
    return cancelled


def find_ties(
    tx: Transaction, ids: Sequence[int]
) -> Operation[tuple[dict[int, tuple[str, ...]], list[tuple[int, int]]]]:
    """The unique keys of these jobs, and what each still has to wait for."""
    keys = {job: tuple(key) for job, *key in (yield _KEYS, {"ids": ids})}
    return keys, [(job, need) for job, need, _ in (yield _OPEN_EDGES, {"ids": ids})]


def replay(tx: Transaction, ids: Sequence[int]) -> Operation[Report]:
    transitions = Transitions(tx)
    job_rows = yield from transitions.load(sorted(ids))
    report: Report = {job_row.id: job_row.state in FAILED for job_row in job_rows}
    job_rows = [job_row for job_row in job_rows if job_row.state in FAILED]
    parent_ids = {
        each for job_row in job_rows for each in (job_row.parent_id, job_row.root_id) if each
    }
    parents = {
        job_row.id: job_row
        for job_row in (yield from transitions.load(parent_ids, roots_locked=True))
    }
    keys = [
        (job_row.task, job_row.key, job_row.unique_key)
        for job_row in job_rows
        if job_row.unique_key
    ]
    holders = {key: holder.id for key, holder in (yield from find_holders(keys)).items()}

    for job_row in job_rows:
        if job_row.parent_id and not _takes_back(parents, job_row):
            report[job_row.id] = ConfigError(
                f"job {job_row.id} cannot run again by itself, since its parent has moved on; "
                f"replay job {job_row.parent_id}"
            )
        elif job_row.unique_key:
            holder = holders.setdefault((job_row.task, job_row.key, job_row.unique_key), job_row.id)
            if holder != job_row.id:
                report[job_row.id] = DuplicateJob(
                    f"job {job_row.id} cannot be replayed: "
                    f"job {holder} now holds its unique key {job_row.unique_key!r}"
                )

    blocked = yield from _check_dependencies(transitions, report)
    for job_row in job_rows:
        if report[job_row.id] is True:
            _revive(
                transitions,
                job_row,
                parents.get(job_row.parent_id or 0),
                blocked=job_row.id in blocked,
            )
    yield _START_AFRESH, {"ids": [job for job, replays in report.items() if replays is True]}
    yield from transitions.conclude()
    return report


def _takes_back(above: dict[int, JobRow], child: JobRow) -> bool:
    parent, root = above.get(child.parent_id or 0), above.get(child.root_id or 0)
    if parent is None or parent.first_child is None or child.id < parent.first_child:
        return False
    if parent.state == State.COMPLETED:
        # Under a parent that has ended, it would be out of reach of an ancestor's cancel.
        return root is not None and root.state == State.COMPLETED
    return parent.state == State.WAITING and not parent.verdict


def _check_dependencies(transitions: Transitions, report: Report) -> Operation[set[int]]:
    """Refuse jobs that would wait for a failed one. Returns those that have to wait."""
    edges = yield _OPEN_EDGES, {"ids": [job for job, replays in report.items() if replays is True]}
    states = yield from dependencies.states_of({need for _, need, _ in edges}, lock=True)
    dependents: dict[int, list[int]] = {}
    for job, need, strict in edges:
        if strict:
            dependents.setdefault(need, []).append(job)
    failed = [
        need
        for need in dependents
        if states.get(need, State.DEAD) in FAILED and report.get(need) is not True
    ]
    while failed:
        need = failed.pop()
        for job in dependents.get(need, ()):
            if report[job] is True:
                report[job] = ConfigError(
                    f"job {job} cannot be replayed: it depends on job {need}, "
                    f"which is {states.get(need, 'gone')}"
                )
                failed.append(job)
    for _, need, _ in edges:
        if states.get(need, State.DEAD) in FINISHED and report.get(need) is not True:
            transitions.resolve(need, states.get(need, "gone"))
    return {job for job, _, _ in edges}


def _revive(
    transitions: Transitions, job_row: JobRow, parent: JobRow | None, *, blocked: bool
) -> None:
    # Only a finalize step that failed by itself, and has all its children, picks up where it was.
    gathered = job_row.phase == Phase.FINALIZE and job_row.children_failed == 0
    if not (gathered and job_row.state == State.DEAD):
        job_row.phase = Phase.RUN.value
        job_row.first_child = job_row.children = job_row.children_left = job_row.children_failed = (
            None
        )
    job_row.verdict = job_row.finished_at = None
    job_row.failures = job_row.crashes = job_row.superseded = 0
    job_row.run_at = transitions.tx.now
    if blocked:
        transitions.move(job_row, State.BLOCKED)
    else:
        transitions.release(job_row)
    if parent and parent.children_left:
        parent.children_left += 1
        if not job_row.optional:
            parent.children_failed = (parent.children_failed or 1) - 1
        transitions.touch(parent)
