"""What passes between tasks, the store and the actors: new jobs, claims and outcomes."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from actors.model.history import Failure
from actors.model.limiter import Scope
from actors.model.records import Progress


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


# Placement, arguments as JSON, and dependencies: ids of stored jobs, or ~n for entry n of the
# batch. A plain tuple, since one is made for every job.
NewJob = tuple[Placement, str, tuple[int, ...]]


@dataclass(slots=True)
class Origin:
    """What the jobs that one claim took from one lane have in common."""

    queue: str
    task: str
    key: str
    token: int
    claimed_at: float
    limited: bool = False
    probe: bool = False


@dataclass(slots=True, eq=False)
class Claim:
    """A job that this worker holds."""

    origin: Origin
    id: int
    arguments: str | bytes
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
    value: str | None
    stopped: bool = False
    abandoned: bool = False  # Its thread runs on, so it has no outcome and is not handed back.


class Ending(Enum):
    """How an attempt ended."""

    COMPLETED = auto()
    SPAWNED = auto()  # The first phase returned; children or a finalize step are to come.
    ABORTED = auto()  # The abort step returned.
    FAILED = auto()
    SNOOZED = auto()
    RELEASED = auto()  # Stopped by a shutdown or a cancel, through no fault of its own.


class Spawn(NamedTuple):
    children: list[NewJob]
    has_finalize: bool
    has_abort: bool


@dataclass(slots=True)
class Outcome:
    claim: Claim
    ending: Ending
    result: str | None = None
    progress: Progress | None = None
    duration: float = 0.0
    failure: Failure | None = None
    delay: float | None = None  # Until the next attempt. None after a failure means none.
    unhealthy: bool = False  # Counts against the breaker.
    pause: tuple[Scope, float] | None = None
    spawn: Spawn | None = None
