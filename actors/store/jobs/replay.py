"""Running dead and cancelled jobs again."""

from collections.abc import Collection, Sequence

from actors.model.errors import ActorsError, ConfigError, DuplicateJob
from actors.model.states import FAILED, FINISHED, Phase, State
from actors.model.steps import CALLED, UNDOES
from actors.store.jobs import dependencies
from actors.store.jobs.cancel import Changed
from actors.store.jobs.replay_scope import Replay, ReplayScope
from actors.store.jobs.transitions import JobRow, Transitions
from actors.store.jobs.unique_keys import find_holders
from actors.store.journal import rewinding, steps
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

_OPEN_EDGES = "SELECT job_id, needs, strict FROM actors_edges WHERE job_id IN :ids AND met = 0"
_KEYS = "SELECT id, task, key, unique_key FROM actors_jobs WHERE id IN :ids AND unique_key <> ''"
_START_AFRESH = """
    UPDATE actors_jobs SET progress = NULL, started_at = NULL
    WHERE id IN :ids AND started_at IS NOT NULL"""


def find_ties(
    tx: Transaction, ids: Sequence[int]
) -> Operation[tuple[dict[int, tuple[str, ...]], list[tuple[int, int]]]]:
    """The unique keys of these jobs, and what each still has to wait for."""
    keys = {job_id: tuple(key) for job_id, *key in (yield _KEYS, {"ids": ids})}
    return keys, [(job_id, need) for job_id, need, _ in (yield _OPEN_EDGES, {"ids": ids})]


def replay(
    tx: Transaction, ids: Sequence[int], how: Replay = Replay.PLAIN, from_step: str | None = None
) -> Operation[Changed]:
    """`from_step` is for a single job."""
    transitions = Transitions(tx)
    asked = yield from transitions.load(sorted(ids))
    report: Changed = {job.id: job.state in FAILED for job in asked}
    cut = None
    if from_step is not None and any(report.values()):
        cut = yield from rewinding.find_cut(ids[0], from_step)
        rewinding.cut(tx, cut)
    while True:
        tops = [job for job in asked if report[job.id] is True]
        scope = ReplayScope(transitions, how)
        yield from scope.extend_down_from(tops)
        jobs = {job.id: job for job in (*tops, *scope.descendants)}
        checked = yield from _check_parents_and_keys(transitions, jobs.values(), scope)
        if how is not Replay.FROM_START:
            checked |= yield from rewinding.find_refusals(jobs.keys())
        blocked = yield from _check_dependencies(transitions, checked)
        refused = {job: why for job, why in checked.items() if isinstance(why, ActorsError)}
        # A job runs again with all of its scope or not at all, which may change the rest.
        report |= {scope.top_of.get(job, job): why for job, why in refused.items()}
        if not refused.keys() & {*scope.top_of, *scope.top_of.values()}:
            break

    if cut and isinstance(refusal := report[ids[0]], ActorsError):
        raise refusal  # Which takes the cut back.
    reviving = [jobs[job] for job in sorted(jobs) if job not in refused]  # Parents come first.
    for job in reviving:
        rejoins = job.id in scope.rejoining
        afresh = how is Replay.FROM_START or bool(cut and cut.first[:2] == (job.id, Phase.RUN))
        _revive(transitions, job, afresh=afresh, rejoins=rejoins, blocked=job.id in blocked)
    yield _START_AFRESH, {"ids": [job.id for job in reviving]}
    phases = {job.id: job.phase for job in reviving}
    yield from rewinding.prepare_replay(tx, phases, from_start=how is Replay.FROM_START, where=cut)
    yield from steps.count_children(tx, _parents_of_called(reviving), +1)
    yield from transitions.conclude()
    return report


def _check_parents_and_keys(
    transitions: Transitions, jobs: Collection[JobRow], scope: ReplayScope
) -> Operation[Changed]:
    alone = [job for job in jobs if job.parent_id and job.id not in scope.top_of]
    above_ids = {each for job in alone for each in (job.parent_id, job.root_id) if each}
    above = {job.id: job for job in (yield from transitions.load(above_ids, roots_locked=True))}
    calls = yield from steps.find_calls(_parents_of_called(alone))
    report: Changed = dict.fromkeys((job.id for job in jobs), True)
    report |= scope.refusals
    for job in alone:
        if not _takes_back(above, job, calls.get(job.id)):
            report[job.id] = ConfigError(
                f"job {job.id} cannot run again by itself, since its parent has moved on; "
                f"replay job {job.parent_id}"
            )

    keys = [(job.task, job.key, job.unique_key) for job in jobs if job.unique_key]
    holders = {key: holder.id for key, holder in (yield from find_holders(keys)).items()}
    for job in jobs:
        if job.unique_key and report[job.id] is True:
            holder = holders.setdefault((job.task, job.key, job.unique_key), job.id)
            if holder != job.id:
                report[job.id] = DuplicateJob(
                    f"job {job.id} cannot be replayed: "
                    f"job {holder} now holds its unique key {job.unique_key!r}"
                )
    return report


def _parents_of_called(jobs: Collection[JobRow]) -> dict[int, int]:
    return {job.id: job.parent_id for job in jobs if job.parent_id and job.optional == CALLED}


def _takes_back(above: dict[int, JobRow], child: JobRow, call: steps.OpenCall | None) -> bool:
    parent, root = above.get(child.parent_id or 0), above.get(child.root_id or 0)
    if child.optional == UNDOES:  # It is worth running whenever it can be.
        return parent is None or bool(parent.final_state)
    if parent and call:
        return call.children_left > 0 and parent.phase == Phase.RUN and not parent.final_state
    if parent is None or parent.first_child is None or child.id < parent.first_child:
        return False
    if parent.state == State.COMPLETED:
        # Under a parent that has ended, it would be out of reach of an ancestor's cancel.
        return root is not None and root.state == State.COMPLETED
    return parent.state == State.WAITING and not parent.final_state


def _check_dependencies(transitions: Transitions, report: Changed) -> Operation[set[int]]:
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


def _revive(
    transitions: Transitions, job: JobRow, *, afresh: bool, rejoins: bool, blocked: bool
) -> None:
    # A finalize function that failed by itself, and has all its children, picks up where it was.
    gathered = job.phase == Phase.FINALIZE and job.children_failed == 0 and job.state == State.DEAD
    if rejoins:
        job.children_left = job.children_failed = 0
    elif afresh or not gathered:
        job.phase = Phase.RUN.value
        job.first_child = job.children = job.children_left = job.children_failed = None
    job.final_state = job.finished_at = None
    job.failures = job.crashes = job.superseded = 0
    job.run_at = transitions.tx.now
    if rejoins or blocked:
        transitions.move(job, State.WAITING if rejoins else State.BLOCKED)
    else:
        transitions.release(job)

    parent = transitions.loaded(job.parent_id)
    if parent and parent.state not in FINISHED:
        parent.children_left = (parent.children_left or 0) + 1
        if not job.optional:
            parent.children_failed = (parent.children_failed or 1) - 1
        transitions.touch(parent)
