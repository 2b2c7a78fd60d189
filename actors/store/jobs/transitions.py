"""The one place where a job's end is decided and passed on to its parent, children and dependents.

`Transitions` locks and loads the jobs it needs, changes them in memory, and writes them back at
once. Cascades of any depth therefore take a few statements and no recursion.

A job that is to end dead or cancelled is first given that as its final state. It reaches the state
when its handler has unwound, its descendants have ended, and its abort function has run.
"""

import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from actors.model import history
from actors.model.history import Failure
from actors.model.limiter import Scope
from actors.model.records import EventKind
from actors.model.states import FINISHED, SUSPECT_CRASHES, Phase, State
from actors.model.steps import CALLED, UNDOES
from actors.model.work import BATCH_BYTES
from actors.store import followups
from actors.store.followups import Followup
from actors.store.history import deaths
from actors.store.jobs import dependencies
from actors.store.journal import steps
from actors.store.limits import stored
from actors.store.sql.operation import Operation, chunks, chunks_by_size
from actors.store.sql.rows import Rows
from actors.store.transaction import Transaction
from actors.store.wakeups import Topic


@dataclass(slots=True)
class JobRow:
    """A locked job."""

    queue: str
    task: str
    key: str
    unique_key: str | None
    parent_id: int | None
    root_id: int | None
    optional: int
    fail_fast: int
    rank: int
    ordered: int | None
    aborts_left: int | None  # Its `on_abort` calls that have yet to run.
    id: int  # The fields from here on are written back.
    state: str
    phase: int
    final_state: str | None  # How it is to end, once nothing of it runs any more.
    token: int | None
    failures: int
    crashes: int
    run_at: float
    expires_at: float | None
    finished_at: float | None
    errors: str | None  # Only the new entries, if the stored ones were left unread.
    superseded: int
    has_finalize: int | None
    has_abort_function: int | None
    first_child: int | None  # Children with lower ids are from before a replay.
    children: int | None
    children_left: int | None
    children_failed: int | None
    unread_bytes: int  # The size of an error history that was too long to load. Not written.
    is_replaced: int  # A newer call has its unique key, and it has stored no step. Not written.
    result: str | None = None  # Never loaded. None leaves the stored one.

    @property
    def is_suspended(self) -> bool:
        """Whether it is a workflow that the end of a wait is to resume."""
        return self.state == State.WAITING and self.phase == Phase.RUN and not self.final_state


class EndedChild(NamedTuple):
    id: int
    state: str
    parent_id: int
    optional: int


# The columns, in the order of the fields. They are stored names, and do not follow a rename.
_READ_ONLY = (
    "queue task key unique_key parent_id root_id optional fail_fast rank ordered aborts_left"
)
_CHANGEABLE = """
    state phase verdict token failures crashes run_at expires_at finished_at errors superseded
    has_finalize has_abort_function first_child children children_left children_failed"""
_LOADED = f"{_READ_ONLY} id {_CHANGEABLE}".split()
_WRITTEN = f"id {_CHANGEABLE} result"
_written = operator.attrgetter(*_WRITTEN.replace("verdict", "final_state").split())

_LOCK_ROOTS = "SELECT 1 FROM actors_jobs WHERE id IN :ids ORDER BY id {lock}"
_ROOTS = "SELECT DISTINCT root_id FROM actors_jobs WHERE id IN :ids AND root_id IS NOT NULL"
# After a `Restart` it has none, but is under way all the same.
HAS_STEPS = """(resets IS NOT NULL
    OR (SELECT 1 FROM actors_steps s WHERE s.job_id = actors_jobs.id LIMIT 1) = 1)"""
_IS_SHORT = "errors IS NULL OR {end_size} <= :inline"
_LOAD = f"""
    SELECT {", ".join(_LOADED).replace("errors", f"CASE WHEN {_IS_SHORT} THEN errors END")},
        CASE WHEN {_IS_SHORT} THEN 0 ELSE {{end_size}} END,
        CASE WHEN superseded = 0 THEN 0 WHEN {HAS_STEPS} THEN 0 ELSE 1 END
    FROM actors_jobs WHERE id IN :ids ORDER BY id """
_ASSIGNMENTS = [f"{name} = r.{name}" for name in _CHANGEABLE.split() if name != "errors"]
_WRITE = f"""
    UPDATE actors_jobs SET {", ".join(_ASSIGNMENTS)},
        errors = coalesce(r.errors, actors_jobs.errors),
        result = coalesce(r.result, actors_jobs.result)
    FROM {{rows}} WHERE actors_jobs.id = {{one}}r.id{{end}}"""
_HISTORIES = "SELECT id, errors FROM actors_jobs WHERE id IN :ids"
_WRITE_HISTORIES = """
    UPDATE actors_jobs SET errors = r.errors FROM {rows} WHERE actors_jobs.id = {one}r.id{end}"""
_DESCENDANTS = f"""
    WITH RECURSIVE down(id) AS (
        SELECT id FROM actors_jobs INDEXED BY actors_children
        WHERE parent_id IN :ids AND finished_at IS NULL AND optional <> {UNDOES}
        UNION
        SELECT j.id FROM down SEEK actors_jobs j BY actors_children ON parent_id = down.id
        WHERE j.finished_at IS NULL AND j.optional <> {UNDOES}
    ) SELECT id FROM down"""
# A job whose replacement ends without running holds its unique key again.
_FOLLOWED = "SELECT needs FROM actors_edges WHERE job_id IN :ids AND strict = 0"
_RETURN_KEYS = "UPDATE actors_jobs SET superseded = 0 WHERE id IN :ids AND finished_at IS NULL"
_ANY_EDGES = """
    SELECT 1 FROM actors_edges INDEXED BY actors_edges_needs
    WHERE needs BETWEEN :low AND :high AND met < 1 ORDER BY needs LIMIT 1"""
_MEET = """
    UPDATE actors_edges INDEXED BY actors_edges_needs SET met = 1
    WHERE needs IN :ids AND met < 1 AND strict <= :strict RETURNING job_id"""
_STILL_BLOCKED = """
    SELECT r.id FROM {rows}
    WHERE (SELECT 1 FROM actors_edges e INDEXED BY actors_edges_open
        WHERE e.job_id = r.id AND e.met = 0 LIMIT 1) = 1"""

_TOO_LATE = Failure("Expired", "it expired before it started")


class Transitions:
    def __init__(self, tx: Transaction) -> None:
        self.tx = tx
        self._jobs: dict[int, JobRow] = {}
        self._roots: set[int] = set()
        self._changed: dict[int, JobRow] = {}
        self._parents_to_cancel: list[JobRow] = []  # Their descendants are yet to be cancelled.
        self._unexplained: set[int] = set()  # Ended jobs whose history is yet to be read.
        self._no_longer_waiting: list[int] = []  # Workflows, whose waits are to resume nothing.
        self._deaths: list[deaths.Death] = []
        self._no_longer_dead: list[int] = []
        self._successors: list[int] = []  # Jobs that ended while they may have followed another.
        self._ended: list[EndedChild] = []  # Jobs whose parents are yet to hear.
        self._resolved: dict[int, str] = {}  # Jobs whose dependents are yet to hear.

    def lock_roots(self, ids: Iterable[int]) -> None:
        """Whoever changes any job of a tree holds its root first."""
        if self.tx.dialect.concurrent and (new := set(ids) - self._roots):
            self.tx.defer(_LOCK_ROOTS, {"ids": new})
            self._roots |= new

    def load(
        self, ids: Collection[int], *, roots_locked: bool = False, wait: bool = True
    ) -> Operation[list[JobRow]]:
        """Those of these jobs that exist and, unless it may `wait`, that nobody else has locked."""
        missing = sorted({each for each in ids if each not in self._jobs})
        if missing and self.tx.dialect.concurrent and not roots_locked:
            self.lock_roots([root for (root,) in (yield _ROOTS, {"ids": missing})])
        for chunk in chunks(missing):
            parameters = {"ids": chunk, "inline": BATCH_BYTES // len(missing)}
            for row in (yield _LOAD + ("{lock}" if wait else "{skip}"), parameters):
                job = JobRow(*row)
                self._jobs[job.id] = job
        return [self._jobs[each] for each in ids if each in self._jobs]

    def loaded(self, job_id: int | None) -> JobRow | None:
        return self._jobs.get(job_id or 0)

    def touch(self, job: JobRow) -> None:
        self._changed[job.id] = job

    def move(self, job: JobRow, state: State) -> None:
        self.tx.move(job, job.state, state)
        if job.state == State.DEAD:
            self._no_longer_dead.append(job.id)
        if job.state == State.WAITING and job.phase == Phase.RUN:
            self._no_longer_waiting.append(job.id)
        if state == State.PENDING:
            group = job.queue, job.task, job.rank, job.key
            self.tx.note_ready(group, job.id, is_suspect=job.crashes >= SUSPECT_CRASHES)
        if job.key and job.state == State.RUNNING:
            self.tx.freed_keys.add(job.key)
        if job.ordered and (state in FINISHED or job.state == State.DEAD):
            stored.announce(self.tx, Scope(key=job.key))  # It may be another job's turn.
        job.state, job.token = str(state), None
        self._changed[job.id] = job

    def requeue(self, job: JobRow, delay: float = 0.0) -> None:
        job.run_at = self.tx.now + delay
        self.release(job)

    def resume(self, job: JobRow) -> None:
        if job.is_suspended:
            self.requeue(job)

    def release(self, job: JobRow) -> None:
        """Make the job ready, as of its `run_at`."""
        later = job.run_at > self.tx.now
        self.move(job, State.SCHEDULED if later else State.PENDING)
        if later:
            self.tx.wakeups.add(Topic.TIMER)

    def add_error(self, job: JobRow, failure: Failure) -> None:
        job.errors = history.append(job.errors, failure, job.failures, job.phase, self.tx.now)

    def request_end(self, job: JobRow, final_state: State, reason: Failure | None) -> bool:
        """Decide that the job will not complete. False if its end was decided already."""
        if job.final_state or job.state in FINISHED:
            return False
        job.final_state = final_state.value
        self._changed[job.id] = job
        if reason:
            self.add_error(job, reason)
        if job.state == State.RUNNING:
            self.tx.wakeups.add(Topic.CANCEL)
            if job.children_left:
                self._parents_to_cancel.append(job)
        else:
            self._end_after_children(job)
        return True

    def expire(self, jobs: Iterable[JobRow]) -> None:
        """Cancel those that were to start by now."""
        for job in jobs:
            if job.expires_at is not None and job.expires_at <= self.tx.now:
                self.request_end(job, State.CANCELLED, _TOO_LATE)

    def fail(self, job: JobRow, final_state: State, reason: Failure | None = None) -> None:
        """End a job whose attempt is over, unless it was cancelled meanwhile: that stands."""
        if not job.final_state:
            job.final_state = final_state.value
            if reason:
                self.add_error(job, reason)
        self._end_after_children(job)

    def _end_after_children(self, job: JobRow) -> None:
        if not job.children_left:
            self.carry_out_end(job)
            return
        if job.state != State.WAITING:  # A workflow's children run whatever its own state.
            self.move(job, State.WAITING)
        self._parents_to_cancel.append(job)

    def carry_out_end(self, job: JobRow) -> None:
        """Give its final state to a job of which nothing runs, once it has cleaned up."""
        assert job.final_state
        if job.has_abort_function and job.phase == Phase.FINALIZE:
            job.phase, job.failures, job.crashes = Phase.ABORT.value, 0, 0
            if job.state == State.PENDING:
                self.touch(job)
            else:
                self.requeue(job)
        elif job.aborts_left:
            if job.state != State.WAITING:
                self.move(job, State.WAITING)
            followups.add(self.tx, [job.id], Followup.TO_UNDO)
        else:
            self._end(job, State(job.final_state))

    def stop_waiting(self, job: JobRow) -> None:
        """Move on a waiting parent that has no unfinished child."""
        if job.final_state:
            self.carry_out_end(job)
        elif job.children_failed:
            reason = Failure("ChildFailed", f"{job.children_failed} of its children failed")
            self.fail(job, State.DEAD, reason)
        elif job.has_finalize:
            self.requeue(job)
        else:
            self.complete(job)

    def complete(self, job: JobRow) -> None:
        self._end(job, State.COMPLETED)

    def _end(self, job: JobRow, state: State) -> None:
        if job.unique_key and job.state == State.BLOCKED:
            self._successors.append(job.id)
        self.move(job, state)
        job.finished_at, job.expires_at = self.tx.now, None
        self.announce_end(job)

    def announce_end(self, job: JobRow) -> None:
        state = State(job.state)
        if state == State.DEAD or state.value in self.tx.wanted_events:
            if job.unread_bytes and state != State.COMPLETED:
                self._unexplained.add(job.id)
            else:
                self._record_end(job, job.errors)
        children = [EndedChild(job.id, state, job.parent_id, job.optional)] if job.parent_id else []
        self.pass_on_end([job.id], state, children)

    def _record_end(self, job: JobRow, errors: str | None) -> None:
        cause = None if job.state == State.COMPLETED else history.cause_of_end(errors)
        if job.state == State.DEAD:
            self._deaths.append(deaths.Death(job.id, job.queue, job.task, cause))
        self.tx.record(EventKind(job.state), job.id, job, error=cause and str(cause), cause=cause)

    def pass_on_end(self, ids: Collection[int], state: State, children: list[EndedChild]) -> None:
        """Pass on the end of these jobs. `children` are those of them that have a parent."""
        self._ended += children
        self._resolved.update(dict.fromkeys(ids, state))
        self.tx.ended += ids
        self.tx.wakeups.add(Topic.ENDED)

    def resolve(self, job_id: int, state: str) -> None:
        """Tell the dependents of a job that ended, or vanished, before their edges were seen."""
        self._resolved[job_id] = state

    def conclude(self) -> Operation[None]:
        """Follow every consequence, then write all changes."""
        climbed = False
        while self._parents_to_cancel or self._ended or self._resolved:
            if self._parents_to_cancel:
                yield from self._cancel_descendants()
            elif self._ended:
                yield from self._tell_parents(load_ancestors=climbed)
                climbed = True
            else:
                yield from self._tell_dependents()
        steps.stop_awaiting(self.tx, self._no_longer_waiting)
        if self._changed:
            yield from self._extend_unread_histories()
            yield from deaths.forget(self.tx, self._no_longer_dead)
            deaths.record(self.tx, self._deaths)
        for chunk in chunks(list(self._changed.values()), 1000):
            self.tx.defer(_WRITE, {"rows": Rows.of(_WRITTEN, list(map(_written, chunk)))})
        if self._successors and (followed := (yield _FOLLOWED, {"ids": self._successors})):
            yield _RETURN_KEYS, {"ids": [each for (each,) in followed]}

    def _extend_unread_histories(self) -> Operation[None]:
        """A few at a time, since a thousand long histories take hundreds of megabytes."""
        jobs = [
            job
            for job in self._changed.values()
            if job.unread_bytes and (job.errors or job.id in self._unexplained)
        ]
        for some in chunks_by_size(jobs, [job.unread_bytes for job in jobs], BATCH_BYTES):
            histories = dict((yield _HISTORIES, {"ids": [job.id for job in some]}))
            extended = []
            for job in some:
                errors = history.join(histories.pop(job.id), job.errors)
                if job.errors:
                    extended.append((job.id, errors))
                if job.id in self._unexplained:
                    self._record_end(job, errors)
                job.errors = None
            if extended:
                self.tx.defer(_WRITE_HISTORIES, {"rows": Rows.of("id errors", extended)})

    def _cancel_descendants(self) -> Operation[None]:
        rows = yield _DESCENDANTS, {"ids": [job.id for job in self._parents_to_cancel]}
        yield from self.cancel_children([each for (each,) in rows])
        # Those among them that are parents had their descendants in the same list.
        self._parents_to_cancel = []

    def cancel_children(self, ids: Collection[int]) -> Operation[None]:
        """Cancel jobs that their parents no longer need. Their roots must be locked."""
        yield from self.load(ids, roots_locked=True, wait=False)
        # A running job may be locked by its handler's own transaction, for any length of time.
        locked = yield from dependencies.states_of(set(ids) - self._jobs.keys(), lock=False)
        later = {job for job, state in locked.items() if state == State.RUNNING}
        followups.add(self.tx, later, Followup.TO_CANCEL)
        for job in (yield from self.load([x for x in ids if x not in later], roots_locked=True)):
            self.cancel_child(job)

    def cancel_child(self, job: JobRow) -> None:
        parent = self._jobs.get(job.parent_id or 0)
        has_moved_on = job.optional == CALLED and not (parent and parent.final_state)
        cause = "no longer waits for it" if has_moved_on else "will not complete"
        reason = Failure("Cancelled", f"its parent, job {job.parent_id}, {cause}")
        self.request_end(job, State.CANCELLED, reason)

    def _tell_parents(self, *, load_ancestors: bool) -> Operation[None]:
        ended, self._ended = self._ended, []
        parents = {parent for _, _, parent, _ in ended} - self._jobs.keys()
        if parents and load_ancestors:
            parents |= {parent for _, parent in (yield from dependencies.ancestors(parents))}
        yield from self.load(parents, roots_locked=True)
        for child, state, parent_id, optional in ended:
            parent = self._jobs.get(parent_id)
            # A child that was replayed after its parent ended has nobody waiting for it.
            if not parent or not parent.children_left:
                continue
            parent.children_left -= 1
            self._changed[parent.id] = parent
            if state != State.COMPLETED and not optional:
                parent.children_failed = (parent.children_failed or 0) + 1
                reason = Failure("ChildFailed", f"its child, job {child}, is {state}")
                if parent.fail_fast and self.request_end(parent, State.DEAD, reason):
                    continue
            waits_for_all = parent.state == State.WAITING and not parent.is_suspended
            if waits_for_all and not parent.children_left:
                self.stop_waiting(parent)
        called = {each.id: each.parent_id for each in ended if each.optional == CALLED}
        for parent_id in sorted((yield from steps.count_children(self.tx, called, -1))):
            self.resume(self._jobs[parent_id])

    def _tell_dependents(self) -> Operation[None]:
        resolved, self._resolved = self._resolved, {}
        among = {"low": min(resolved), "high": max(resolved)}
        if (yield from self.tx.expect(_ANY_EDGES, among, 0)) is None:
            return
        completed = [each for each, state in resolved.items() if state == State.COMPLETED]
        failed = [each for each, state in resolved.items() if state != State.COMPLETED]
        freed: set[int] = set()
        for ids, strict in ((completed, 1), (failed, 0)):
            if ids:
                freed.update(each for (each,) in (yield _MEET, {"ids": ids, "strict": strict}))
        doomed = (yield from dependencies.dependents(failed, strict=True)) if failed else ()
        yield from self.load(freed | {job_id for _, job_id in doomed})
        for need, job_id in doomed:
            if (job := self._jobs.get(job_id)) and job.state == State.BLOCKED:
                state = resolved.get(need, State.CANCELLED)
                reason = Failure("DependencyFailed", f"it depends on job {need}, which is {state}")
                self.request_end(job, State.CANCELLED, reason)
        blocked = [job for job in (yield from self.load(freed)) if job.state == State.BLOCKED]
        if blocked:
            # Read only now that the jobs are locked: another transaction may meet the last edge.
            rows = Rows(len(blocked), id=[job.id for job in blocked])
            still = {each for (each,) in (yield _STILL_BLOCKED, {"rows": rows})}
            for job in blocked:
                if job.id not in still:
                    job.run_at = max(job.run_at, self.tx.now)
                    self.release(job)
