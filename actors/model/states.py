"""The states of a job, and every move between them."""

from enum import IntEnum, StrEnum


class State(StrEnum):
    SCHEDULED = "scheduled"
    BLOCKED = "blocked"
    PENDING = "pending"
    RUNNING = "running"
    WAITING = "waiting"
    COMPLETED = "completed"
    DEAD = "dead"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self in FINISHED


class Phase(IntEnum):
    """Which of a task's functions the job's next attempt runs."""

    RUN = 0
    FINALIZE = 1
    ABORT = 2


FAILED = frozenset({State.DEAD, State.CANCELLED})
FINISHED = FAILED | {State.COMPLETED}

# A job is a suspect after this many crashes, and dead at the limit.
SUSPECT_CRASHES = 2
CRASH_LIMIT = 5

TRANSITIONS: dict[tuple[State, State], str] = {
    (State.SCHEDULED, State.PENDING): "due, run now, replaced",
    (State.SCHEDULED, State.BLOCKED): "replaced",
    (State.SCHEDULED, State.WAITING): "cancel, with children to end",
    (State.SCHEDULED, State.CANCELLED): "cancel, expiry",
    (State.BLOCKED, State.PENDING): "dependencies completed",
    (State.BLOCKED, State.SCHEDULED): "dependencies completed",
    (State.BLOCKED, State.WAITING): "cancel, with on_abort calls to run",
    (State.BLOCKED, State.CANCELLED): "cancel, expiry, failed dependency",
    (State.PENDING, State.RUNNING): "claim",
    (State.PENDING, State.SCHEDULED): "replaced",
    (State.PENDING, State.BLOCKED): "replaced",
    (State.PENDING, State.WAITING): "cancel, with children to end",
    (State.PENDING, State.DEAD): "bad row in the inbox",
    (State.PENDING, State.CANCELLED): "cancel, expiry",
    (State.RUNNING, State.COMPLETED): "returned",
    (State.RUNNING, State.WAITING): "first phase returned, suspended",
    (State.RUNNING, State.SCHEDULED): "retry, snooze",
    (State.RUNNING, State.PENDING): "shutdown, preemption, rescue, abort function",
    (State.RUNNING, State.DEAD): "last failure, crash",
    (State.RUNNING, State.CANCELLED): "cancel",
    (State.WAITING, State.PENDING): "finalize or abort function, resumed",
    (State.WAITING, State.COMPLETED): "children completed",
    (State.WAITING, State.DEAD): "child failed",
    (State.WAITING, State.CANCELLED): "cancel",
    (State.DEAD, State.PENDING): "replay",
    (State.DEAD, State.BLOCKED): "replay",
    (State.DEAD, State.WAITING): "replay of failed children",
    (State.CANCELLED, State.WAITING): "replay of failed children",
    (State.CANCELLED, State.PENDING): "replay",
    (State.CANCELLED, State.BLOCKED): "replay",
}
