"""What passes between tasks, the store and the actors: new jobs, claims and outcomes.

All are immutable. They are tuples because one of each is made for every job.
"""

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from operator import attrgetter
from typing import Any, NamedTuple

from actors.model.history import Failure
from actors.model.limiter import Scope
from actors.model.logs import NewLines
from actors.model.records import Progress
from actors.model.steps import RunEnd
from actors.model.streams import StreamChange, StreamChanges

BATCH_BYTES = 16 * 2**20
"""The most payload that one statement should carry, to or from the database."""
# Counted for each job of a batch, so that a bound on bytes also bounds a transaction's rows.
_BYTES_PER_FOLLOWER = 1000

_others = attrgetter("others")


class Placement(NamedTuple):
    """All of a call but its arguments. Calls without options share their task's."""

    queue: str
    task: str
    key: str = ""
    rank: int = 0  # Minus the priority, so that one ascending index gives the order of service.
    timeout: float | None = None
    fail_fast: int = 1
    delay: float | None = None
    run_at: float | None = None
    expires_in: float | None = None
    unique_key: str | None = None
    replace: bool = False
    headers: str | None = None
    optional: int = 0
    costs: str | None = None
    ordered: int | None = None
    tags: str | None = None  # As JSON.
    max_delay: float | None = None
    unique_for: float | None = None


class Entry(NamedTuple):
    """A job of the same batch, which has no id yet."""

    position: int


class NewJob(NamedTuple):
    placement: Placement
    arguments: str  # As JSON.
    needs: tuple[int | Entry, ...] = ()  # Its dependencies: ids of stored jobs, or entries.


class DuplicateId(int):
    """The id that an enqueue gives for a call that resolved to another job."""


class NewIds(list[int]):
    """What an enqueue gives."""

    created_by = math.inf
    """A time on the store's clock by which all of these jobs existed."""

    def __getitem__(self, index: Any) -> Any:
        """A shared commit gives each caller a slice."""
        part = super().__getitem__(index)
        if isinstance(index, slice):
            part = NewIds(part)
            part.created_by = self.created_by
        return part


class JobRef(NamedTuple):
    """A job's id, and what tells it from a later job with that id: see `jobs/same_job.py`."""

    id: int
    created_by: float = math.inf


class NeededId(int):
    """The id of a dependency that was given as a handle."""

    ref: JobRef


class Ready(NamedTuple):
    """Some jobs that have become pending."""

    queue: str
    task: str
    rank: int
    key: str
    first: int  # None of them has a lower id.
    jobs: int
    is_suspect: bool = False


class Origin(NamedTuple):
    """What the jobs that one claim took from one group have in common."""

    queue: str
    task: str
    key: str
    token: int
    claimed_at: float
    rank: int = 0
    capped: bool = False  # Whether its end makes room under a cap.
    probe: bool = False  # Whether it tests a service for a half-open breaker.
    alias_of: str = ""  # The task's own name, if the job is stored under an alias.
    others: "tuple[Claim, ...]" = ()  # For the first job of a batch, the rest. They share its slot.
    leader: int = 0  # For every job of a batch, the id of the first.

    @property
    def limited_as(self) -> str:
        """The name that the task's limits are kept under."""
        return self.alias_of or self.task


class Claim(NamedTuple):
    """A job that a worker has claimed, for one attempt."""

    origin: Origin
    id: int
    arguments: str | bytes | None  # None if the payload was too large to come with the claim.
    value: str | None  # What the first phase returned, in a later phase.
    size: int  # Of those two, in bytes. For the first job of a batch, of all its jobs.
    run_at: float
    failures: int
    crashes: int
    phase: int
    timeout: float | None
    parent_id: int | None
    root_id: int | None
    optional: int
    scheduled_for: float
    headers: str | None
    tags: str | None = None
    resets: str | None = None

    # Claims are kept in sets, which must not hash their payloads.
    __hash__ = object.__hash__  # type: ignore[misc]
    __eq__ = object.__eq__  # type: ignore[misc]

    def jobs(self) -> "tuple[Claim, ...]":
        """This claim, and any that follow it in a batch."""
        return (self, *self.origin.others)


class Ending(Enum):
    """How an attempt ended."""

    COMPLETED = auto()
    SPAWNED = auto()  # The first phase returned; children or a finalize function are to come.
    ABORTED = auto()  # The abort function returned.
    FAILED = auto()
    SNOOZED = auto()
    SUSPENDED = auto()  # A workflow has nothing to do but wait.
    RESTARTED = auto()  # A workflow is to begin anew. The outcome's result has its arguments.
    RELEASED = auto()  # Stopped by a shutdown or a cancel, through no fault of its own.
    UNSTARTED = auto()  # The same, before its handler was called.
    TOO_NEW = auto()  # Its arguments name something that this worker's code does not know.
    CRASHED = auto()  # The child process that ran it died.
    ABANDONED = auto()  # Its thread runs on, so it stays `running` until its worker is gone.


class TimedOutJob(NamedTuple):
    """A job whose attempt has failed, as soon as its stuck thread ends or its worker does."""

    id: int
    message: str
    retry_in: float | None


class Spawn(NamedTuple):
    children: list[NewJob]
    has_finalize: bool
    has_abort: bool


class Pause(NamedTuple):
    """A hold that a handler asked for with `RetryAfter`."""

    scopes: frozenset[Scope]
    seconds: float


class Report(NamedTuple):
    """What an attempt has said of itself, and the store may not have yet."""

    claim: Claim
    progress: Progress | None = None  # Of every job of a batch.
    costs: Mapping[str, int] | None = None
    lines: NewLines | None = None
    stream: StreamChanges | None = None
    may_have_completed: bool = False  # The handler has used `complete_on`.

    def size(self) -> int:
        changes = self.stream.changes if self.stream else ()
        return sum(map(StreamChange.size, changes)) + (self.lines.size() if self.lines else 0)


class Outcome(NamedTuple):
    claim: Claim
    ending: Ending
    result: str | None = None
    report: Report | None = None
    duration: float = 0.0
    failure: Failure | None = None
    delay: float | None = None  # Until the next attempt. None after a failure means none.
    unhealthy: bool = False  # Counts against the breaker.
    pause: Pause | None = None
    spawn: Spawn | None = None
    run_end: RunEnd | None = None
    may_be_locked: bool = False  # The handler has used `complete_on`.
    others: "tuple[Outcome, ...]" = ()  # For the first job of a batch, those of the rest.

    def failed_with(self, failure: Failure, delay: float | None, pause: Pause | None) -> "Outcome":
        """With a failure that counts against breakers. `_replace` would slow a storm of retries."""
        return tuple.__new__(Outcome, (*self[:5], failure, delay, True, pause, *self[9:]))

    def size(self) -> int:
        """The bytes of payload that storing it sends."""
        size = len(self.result or "") + (self.report.size() if self.report else 0)
        if self.run_end and self.run_end.changes:
            size += self.run_end.changes.size()
        if self.others:
            size += sum([each.size() + _BYTES_PER_FOLLOWER for each in self.others])
        if self.spawn is None:
            return size
        return size + sum(len(child.arguments) for child in self.spawn.children)

    @property
    def costs(self) -> Mapping[str, int] | None:
        return self.report.costs if self.report else None

    @property
    def needs_locks(self) -> bool:
        """Whether storing it takes a lock that others may hold: a limit's, a tree's or its own."""
        claim = self.claim
        of_limits = self.failure or claim.origin.probe or self.costs
        of_others = self.others and any(each.needs_locks for each in self.others)
        return bool(of_limits or claim.root_id or self.may_be_locked or of_others)


UNUSUAL = slice(Outcome._fields.index("failure"), None)
"""The fields of an outcome that most leave at their defaults, which are these:"""
NOTHING_UNUSUAL = tuple(Outcome._field_defaults[name] for name in Outcome._fields[UNUSUAL])


def one_for_each_job(outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
    """The outcomes, with those of batches taken apart."""
    if not any(map(_others, outcomes)):
        return outcomes
    return [each for first in outcomes for each in (first._replace(others=()), *first.others)]
