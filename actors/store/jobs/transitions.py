"""The one place where a job's end is decided and passed on to its parent, children and dependents.

A transitions locks and loads the jobs it needs, changes them in memory, and writes them back at once.
Cascades of any depth therefore take a few statements and no recursion.
"""

import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields

from actors.model import history
from actors.model.history import Failure
from actors.model.records import EventKind
from actors.model.states import FINISHED, TRANSITIONS, Phase, State
from actors.store.jobs import dependencies
from actors.store.sql.dialects import Operation, Rows, chunks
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
    id: int  # The fields from here on are written back.
    state: str
    phase: int
    verdict: str | None  # How it is to end, once nothing of it runs any more.
    token: int | None
    failures: int
    crashes: int
    run_at: float
    expires_at: float | None
    finished_at: float | None
    errors: str | None
    superseded: int
    has_finalize: int | None
    has_abort: int | None
    first_child: int | None  # Children with lower ids are from before a replay.
    children: int | None
    children_left: int | None
    children_failed: int | None
    result: str | None = None  # Never loaded. None leaves the stored one.


# A child that has ended: its id, state and parent, and whether it is optional.
Ended = tuple[int, str, int, int]


_NAMES = [each.name for each in fields(JobRow)]
_LOADED, _WRITTEN = _NAMES[:-1], _NAMES[_NAMES.index("id") :]
_written = operator.attrgetter(*_WRITTEN)

_LOCK_ROOTS = "SELECT 1 FROM actors_jobs WHERE id IN :ids ORDER BY id {lock}"
_ROOTS = "SELECT DISTINCT root_id FROM actors_jobs WHERE id IN :ids AND root_id IS NOT NULL"
_LOAD = f"SELECT {', '.join(_LOADED)} FROM actors_jobs WHERE id IN :ids ORDER BY id "
_WRITE = f"""
    UPDATE actors_jobs SET {", ".join(f"{name} = r.{name}" for name in _WRITTEN[1:-1])},
        result = coalesce(r.result, actors_jobs.result)
    FROM {{rows}} WHERE actors_jobs.id = {{one}}r.id{{end}}"""
_DESCENDANTS = """
    WITH RECURSIVE down(id) AS (
        SELECT id FROM actors_jobs INDEXED BY actors_children
        WHERE parent_id IN :ids AND finished_at IS NULL
        UNION
        SELECT j.id FROM down SEEK actors_jobs j BY actors_children ON parent_id = down.id
        WHERE j.finished_at IS NULL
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
        self._job_rows: dict[int, JobRow] = {}
        self._roots: set[int] = set()
        self._changed: dict[int, JobRow] = {}
        self._parents_to_cancel: list[
            JobRow
        ] = []  # Parents whose descendants are yet to be cancelled.
        self._successors: list[int] = []  # Jobs that ended while they may have followed another.
        self._ended: list[Ended] = []  # Jobs whose parents are yet to hear.
        self._resolved: dict[int, str] = {}  # Jobs whose dependents are yet to hear.

    def lock_roots(self, ids: Iterable[int]) -> Operation[None]:
        """Whoever changes any job of a tree holds its root first."""
        if self.tx.dialect.concurrent and (new := set(ids) - self._roots):
            yield _LOCK_ROOTS, {"ids": new}
            self._roots |= new

    def load(
        self, ids: Collection[int], *, roots_locked: bool = False, wait: bool = True
    ) -> Operation[list[JobRow]]:
        """Those of these jobs that exist and, unless it may `wait`, that nobody else has locked."""
        missing = sorted({each for each in ids if each not in self._job_rows})
        if missing and self.tx.dialect.concurrent and not roots_locked:
            yield from self.lock_roots([root for (root,) in (yield _ROOTS, {"ids": missing})])
        for chunk in chunks(missing):
            for row in (yield _LOAD + ("{lock}" if wait else "{skip}"), {"ids": chunk}):
                job_row = JobRow(*row)
                self._job_rows[job_row.id] = job_row
        return [self._job_rows[each] for each in ids if each in self._job_rows]

    def touch(self, job_row: JobRow) -> None:
        self._changed[job_row.id] = job_row

    def move(self, job_row: JobRow, state: State) -> None:
        assert (job_row.state, state) in TRANSITIONS, (job_row.state, state)
        self.tx.count(job_row, job_row.state, state)
        job_row.state, job_row.token = str(state), None
        self._changed[job_row.id] = job_row

    def requeue(self, job_row: JobRow, delay: float = 0.0) -> None:
        job_row.run_at = self.tx.now + delay
        self.release(job_row)

    def release(self, job_row: JobRow) -> None:
        """Make the job ready, as of its `run_at`."""
        later = job_row.run_at > self.tx.now
        self.move(job_row, State.SCHEDULED if later else State.PENDING)
        self.tx.wakeups.add(Topic.TIMER if later else Topic.READY)

    def note(self, job_row: JobRow, failure: Failure) -> None:
        job_row.errors = history.append(
            job_row.errors, failure, job_row.failures, job_row.phase, self.tx.now
        )

    def request_end(self, job_row: JobRow, verdict: State, reason: Failure | None) -> bool:
        """Decide that the job will not complete. False if its end was decided already."""
        if job_row.verdict or job_row.state in FINISHED:
            return False
        job_row.verdict = verdict.value
        self._changed[job_row.id] = job_row
        if reason:
            self.note(job_row, reason)
        if job_row.state == State.RUNNING:
            self.tx.wakeups.add(Topic.CANCEL)
        elif job_row.children_left:
            self._parents_to_cancel.append(job_row)
        else:
            self.close(job_row)
        return True

    def expire(self, job_rows: Iterable[JobRow]) -> None:
        """Cancel those that were to start by now."""
        for job_row in job_rows:
            if job_row.expires_at is not None and job_row.expires_at <= self.tx.now:
                self.request_end(job_row, State.CANCELLED, _TOO_LATE)

    def fail(self, job_row: JobRow, verdict: State, reason: Failure | None = None) -> None:
        """End a job whose attempt is over, unless it was cancelled meanwhile: that stands."""
        if not job_row.verdict:
            job_row.verdict = verdict.value
            if reason:
                self.note(job_row, reason)
        self.close(job_row)

    def close(self, job_row: JobRow) -> None:
        """Carry out the verdict on a job of which nothing runs, after its abort step if any."""
        assert job_row.verdict
        if job_row.has_abort and job_row.phase == Phase.FINALIZE:
            job_row.phase, job_row.failures, job_row.crashes = Phase.ABORT.value, 0, 0
            if job_row.state == State.PENDING:
                self.touch(job_row)
            else:
                self.requeue(job_row)
        else:
            self._end(job_row, State(job_row.verdict))

    def gather(self, job_row: JobRow) -> None:
        """Move on a waiting parent that has no unfinished child."""
        if job_row.verdict:
            self.close(job_row)
        elif job_row.children_failed:
            reason = Failure("ChildFailed", f"{job_row.children_failed} of its children failed")
            self.fail(job_row, State.DEAD, reason)
        elif job_row.has_finalize:
            self.requeue(job_row)
        else:
            self._end(job_row, State.COMPLETED)

    def _end(self, job_row: JobRow, state: State) -> None:
        if job_row.unique_key and job_row.state == State.BLOCKED:
            self._successors.append(job_row.id)
        self.move(job_row, state)
        job_row.finished_at, job_row.expires_at = self.tx.now, None
        if state.value in self.tx.wanted:
            cause = None if state == State.COMPLETED else history.cause_of_end(job_row.errors)
            self.tx.record(EventKind(state), job_row.id, job_row, error=cause and str(cause))
        parent = job_row.parent_id
        self.announce(
            [job_row.id], state, [(job_row.id, state, parent, job_row.optional)] if parent else []
        )

    def announce(self, ids: Collection[int], state: State, children: list[Ended]) -> None:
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
        for chunk in chunks(list(self._changed.values()), 1000):
            yield _WRITE, {"rows": Rows.of(" ".join(_WRITTEN), list(map(_written, chunk)))}
        if self._successors and (followed := (yield _FOLLOWED, {"ids": self._successors})):
            yield _RETURN_KEYS, {"ids": [each for (each,) in followed]}

    def _cancel_descendants(self) -> Operation[None]:
        rows = yield _DESCENDANTS, {"ids": [job_row.id for job_row in self._parents_to_cancel]}
        for job_row in (yield from self.load([each for (each,) in rows], roots_locked=True)):
            reason = Failure("Cancelled", f"its parent, job {job_row.parent_id}, will not complete")
            self.request_end(job_row, State.CANCELLED, reason)
        # Those among them that are parents had their descendants in the same list.
        self._parents_to_cancel = []

    def _tell_parents(self, *, load_ancestors: bool) -> Operation[None]:
        ended, self._ended = self._ended, []
        parents = {parent for _, _, parent, _ in ended} - self._job_rows.keys()
        if parents and load_ancestors:
            parents |= {parent for _, parent in (yield from dependencies.ancestors(parents))}
        yield from self.load(parents, roots_locked=True)
        for child, state, parent_id, optional in ended:
            parent = self._job_rows.get(parent_id)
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
            if not parent.children_left:
                self.gather(parent)

    def _tell_dependents(self) -> Operation[None]:
        resolved, self._resolved = self._resolved, {}
        if not (yield _ANY_EDGES, {"low": min(resolved), "high": max(resolved)}):
            return
        completed = [each for each, state in resolved.items() if state == State.COMPLETED]
        failed = [each for each, state in resolved.items() if state != State.COMPLETED]
        freed: set[int] = set()
        for ids, strict in ((completed, 1), (failed, 0)):
            if ids:
                freed.update(each for (each,) in (yield _MEET, {"ids": ids, "strict": strict}))
        doomed = (yield from dependencies.dependents(failed, strict=True)) if failed else ()
        yield from self.load(freed | {job for _, job in doomed})
        for need, job in doomed:
            if (job_row := self._job_rows.get(job)) and job_row.state == State.BLOCKED:
                state = resolved.get(need, State.CANCELLED)
                reason = Failure("DependencyFailed", f"it depends on job {need}, which is {state}")
                self.request_end(job_row, State.CANCELLED, reason)
        blocked = [
            job_row for job_row in (yield from self.load(freed)) if job_row.state == State.BLOCKED
        ]
        if blocked:
            # Read only now that the jobs are locked: another transaction may meet the last edge.
            rows = Rows(len(blocked), id=[job_row.id for job_row in blocked])
            still = {each for (each,) in (yield _STILL_BLOCKED, {"rows": rows})}
            for job_row in blocked:
                if job_row.id not in still:
                    job_row.run_at = max(job_row.run_at, self.tx.now)
                    self.release(job_row)
