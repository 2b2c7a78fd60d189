"""What a workflow stores as it goes: steps, sleeps, receives and calls, all called steps here."""

import json
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

MAX_STEPS = 10_000
MAX_STEPS_BYTES = 64 * 2**20

CALLED = 2
"""In a child's `optional` column: a workflow called it, and decides what its failure means."""


class StepKind(StrEnum):
    STEP = "step"
    SLEEP = "sleep"
    RECEIVE = "receive"
    CALL = "call"


class StepState(StrEnum):
    OPEN = "open"  # A wait that has not ended.
    AWAITED = "awaited"  # An open wait of a suspended job, which its end resumes.
    DONE = "done"
    REFUSED = "refused"  # A receive whose signal did not fit its type, which ended the job.
    FATAL = "fatal"  # A call whose failure ended the job.


class StepKey(NamedTuple):
    """What identifies a step within its job."""

    phase: int
    name: str  # For a receive, the names of its signals: see `receive_name`.
    turn: int = 0  # For a receive, its place among the run's receives of those names, from 1.


class Step(NamedTuple):
    """The fields are the columns of `actors_steps`."""

    job_id: int
    phase: int
    name: str
    turn: int
    ordinal: int
    kind: str
    state: str = StepState.OPEN.value
    began_at: float = 0.0
    due_at: float | None = None  # The end of a sleep, or the timeout of a receive.
    ended_at: float | None = None
    signal: str | None = None  # The name of the signal that a receive took.
    child_ids: str | None = None  # Of a call, as JSON, in the order given.
    first_child: int | None = None
    last_child: int | None = None
    children_left: int | None = None
    value: str | None = None  # As JSON.

    @property
    def key(self) -> StepKey:
        return StepKey(self.phase, self.name, self.turn)

    @property
    def is_open(self) -> bool:
        return self.state in (StepState.OPEN, StepState.AWAITED)


def receive_name(signals: Iterable[str]) -> str:
    return json.dumps(sorted(set(signals)), ensure_ascii=False)


def signals_of(name: str) -> list[str]:
    signals: list[str] = json.loads(name)
    return signals


def shown_name(kind: str, name: str) -> str:
    return ", ".join(signals_of(name)) if kind == StepKind.RECEIVE else name
