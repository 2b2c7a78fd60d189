"""A workflow's history. Its entries are steps, sleeps, receives and calls, each stored as a row."""

import json
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum, StrEnum
from typing import NamedTuple

MAX_STEPS = 10_000
MAX_STEPS_BYTES = 64 * 2**20

# Values of a child's `optional` column.
CALLED = 2
"""A workflow called it, and decides what its failure means."""
UNDOES = 3
"""It is one of its parent's `on_abort` calls, which no ancestor's cancel stops."""


class StepKind(StrEnum):
    STEP = "step"
    SLEEP = "sleep"
    RECEIVE = "receive"
    CALL = "call"
    ON_ABORT = "on_abort"
    PATCH = "patch"


FIXED_TURNS = {StepKind.PATCH: -1, StepKind.ON_ABORT: -2}
"""These kinds have names of their own, which a step may share."""


class StepState(StrEnum):
    OPEN = "open"  # A wait that has not ended, or a step between two of its tries.
    AWAITED = "awaited"  # An open entry of a suspended job, which its end resumes.
    DONE = "done"
    FAILED = "failed"  # A step that raised, a call whose child failed, or a wait that timed out.
    CANCELLED = "cancelled"  # By the handler, which then went on.
    REFUSED = "refused"  # A receive whose signal did not fit its type, which ended the job.


class Acted(IntEnum):
    """Whether an entry has been begun because of this one's error or cancel."""

    NO = 0
    MAYBE = 1  # By a branch that may have been told of it.
    YES = 2


class Blame(IntEnum):
    """What an entry had to do with its job's end, which decides what a replay may do."""

    NONE = 0
    FINAL = 1  # The job died of its failure, on which nobody acted. A replay tries it again.
    ACTED_ON = 2  # Something was undone because of it, so the job cannot simply go on.


class StepKey(NamedTuple):
    """What identifies an entry within its job."""

    phase: int
    name: str  # For a receive, the names of its signals: see `receive_name`.
    turn: int = 0  # How often the run had used the name before. Receives count from 1.


class StepRow(NamedTuple):
    """The fields are the columns of `actors_steps`. A time that is None is the store's to give."""

    job_id: int
    phase: int
    name: str
    turn: int
    ordinal: int  # The order in which entries were begun.
    kind: str
    state: str = StepState.OPEN.value
    began_at: float | None = None
    due_at: float | None = None  # The end of a sleep or a backoff, or the timeout of a wait.
    ended_at: float | None = None
    signal: str | None = None  # The name of the signal that a receive took.
    child_ids: str | None = None  # Of a call, as JSON, in the order given.
    first_child: int | None = None
    last_child: int | None = None
    children_left: int | None = None
    children_ended_at: float | None = None
    value: str | None = None  # As JSON.
    error: str | None = None  # What it raised, as JSON: see worker/workflows/stored_errors.py.
    failed_tries: int = 0  # Of a `Step` that has a retry of its own.
    place: int | None = None  # The order in which outcomes are given.
    begun_after: int | None = None  # The place of the last outcome given. None inside a step.
    bystanders: str | None = None  # None if it was begun straight after that outcome.
    timeouts: str | None = None  # Of a cancel: which scopes round it had fired, innermost first.
    acted: int = Acted.NO.value
    blame: int = Blame.NONE.value

    @property
    def key(self) -> StepKey:
        return StepKey(self.phase, self.name, self.turn)

    @property
    def is_open(self) -> bool:
        return self.state in (StepState.OPEN, StepState.AWAITED)

    @property
    def is_final_failure(self) -> bool:
        """Whether it has failed in a way that another attempt at the job would only meet again."""
        return self.state == StepState.FAILED and (self.error is None or self.failed_tries > 0)

    @property
    def shown(self) -> str:
        return shown_name(self.kind, self.name)

    @property
    def label(self) -> str:
        return f"{self.kind} {self.shown!r}"

    def size(self) -> int:
        return len(self.value or "") + len(self.error or "")


class Changes(NamedTuple):
    """What a run has to add to its job's history. It can be stored twice with no harm."""

    rows: Sequence[StepRow] = ()
    signals_taken: Sequence[int] = ()
    forgotten: Sequence[StepKey] = ()
    """Errors and cancels on which nobody acted, so that those entries run again."""
    is_progress: bool = False
    """Whether it has a step's new result, or a wait's end."""
    resets: str | None = None
    """The job's new `Resets`, if this progress forgives any failure."""

    def size(self) -> int:
        return sum(map(StepRow.size, self.rows))


class RunEnd(NamedTuple):
    """The part of an attempt's outcome that concerns its job's history."""

    changes: Changes | None = None
    waits: Sequence[StepKey] = ()
    """What a suspended job waits for."""
    blamed: Mapping[StepKey, Blame] = {}
    """What its failed entries are marked with, if the job dies."""


def receive_name(signals: Iterable[str]) -> str:
    return json.dumps(sorted(set(signals)), ensure_ascii=False)


def signals_of(name: str) -> list[str]:
    signals: list[str] = json.loads(name)
    return signals


def shown_name(kind: str, name: str) -> str:
    return ", ".join(signals_of(name)) if kind == StepKind.RECEIVE else name
