"""What users read about jobs: their details, errors and events."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, overload

from actors.model.states import State
from actors.model.steps import StepKind


@overload
def moment(timestamp: float) -> datetime: ...
@overload
def moment(timestamp: None) -> None: ...
def moment(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC)


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """A failure of one attempt, or the reason why a job was ended."""

    type: str
    message: str
    traceback: str
    attempt: int
    phase: str
    at: datetime
    line: str = ""
    """The text of the line that raised it, in the innermost frame of the user's code."""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


@dataclass(frozen=True, slots=True)
class Progress:
    done: float
    total: float | None
    message: str = ""


@dataclass(frozen=True, slots=True)
class StepInfo:
    """An entry of a workflow's history: a step, a wait, an `on_abort` or a `patched`."""

    name: str
    kind: StepKind
    at: datetime
    """When it was first stored: as a step returned, or as a wait began."""
    due_at: datetime | None = None
    """The end of a sleep, or the timeout of a receive."""
    ended_at: datetime | None = None
    state: str = "done"
    """One of "open", "done", "failed" and "cancelled"."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StepDetails(StepInfo):
    """An entry with its outcome. `result` is plain JSON data."""

    number: int
    """Entries are numbered in the order in which they were begun."""
    result: Any
    error: ErrorInfo | None
    children: list[int]
    """The ids of a call's jobs, or of the job of an `on_abort` that has run."""


@dataclass(frozen=True, slots=True)
class SignalInfo:
    """The signals of one name that a job has been sent and has not received."""

    name: str
    count: int
    at: datetime
    """When the oldest was sent."""


@dataclass(frozen=True, slots=True)
class JobInfo:
    """A job as it was stored when it was read. `arguments` and `result` are plain JSON data."""

    id: int
    task: str
    queue: str
    key: str | None
    unique_key: str | None
    priority: int
    arguments: dict[str, Any]
    state: State
    phase: str
    attempts: int
    crashes: int
    parent_id: int | None
    progress: Progress | None
    result: Any
    errors: list[ErrorInfo]
    created_at: datetime
    run_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    steps: list[StepInfo] = field(default_factory=list)
    unread_signals: list[SignalInfo] = field(default_factory=list)
    depends_on: list[int] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    tags: list[str] = field(default_factory=list)
    timeout: float | None = None
    """In seconds, for each attempt."""
    expires_at: datetime | None = None
    """None once the job has started or ended."""
    worker_id: int | None = None
    """None unless the job is running."""


class EventKind(StrEnum):
    ENQUEUED = "enqueued"
    STARTED = "started"
    PROGRESS = "progress"
    RETRYING = "retrying"
    SNOOZED = "snoozed"
    WAITING = "waiting"
    COMPLETED = "completed"
    DEAD = "dead"
    CANCELLED = "cancelled"
    PAUSED = "paused"
    RESUMED = "resumed"


@dataclass(frozen=True, slots=True)
class Event:
    """Something that this client committed. `paused` and `resumed` have no job."""

    kind: EventKind
    job_id: int | None
    task: str | None
    queue: str | None
    key: str | None
    at: datetime
    error: str | None = None
    progress: Progress | None = None
    duplicate: bool = False
    cause: ErrorInfo | None = None
    """What ended a dead or cancelled job."""
