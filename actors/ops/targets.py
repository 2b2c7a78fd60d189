"""The things that actions are done to. Two are equal if they stand for the same thing."""

from dataclasses import dataclass, field
from typing import Any

import actors
from actors import HoldReason, State
from actors.ops.limits import LimitRef


@dataclass(frozen=True)
class Scope:
    """The jobs that match every part that is given. `reason` tells two holds on it apart."""

    queue: str | None = None
    task: str | None = None
    key: str | None = None
    reason: HoldReason | None = None

    @classmethod
    def of(cls, hold: actors.Hold) -> "Scope":
        return cls(hold.queue, hold.task, hold.key, hold.reason)

    @property
    def parts(self) -> tuple[str | None, str | None, str | None]:
        return self.queue, self.task, self.key

    @property
    def filters(self) -> dict[str, Any]:
        """The parts that are given, as arguments for the client."""
        named = zip(("queue", "task", "key"), self.parts, strict=True)
        return {name: part for name, part in named if part is not None}

    @property
    def own_limit(self) -> LimitRef:
        """A limit is on a task or on a queue, and never on both."""
        return LimitRef(None, None if self.task else self.queue, self.task, self.key)

    def covers(self, other: "Scope") -> bool:
        return all(a in (None, b) for a, b in zip(self.parts, other.parts, strict=True))

    def __str__(self) -> str:
        return ", ".join(f"{name} {part}" for name, part in self.filters.items()) or "all queues"


@dataclass(frozen=True)
class JobRef:
    id: int
    task: str = field(compare=False)
    state: State | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"job {self.id} ({self.task})"


@dataclass(frozen=True)
class DeadGroup:
    id: str
    group: actors.ErrorGroup = field(compare=False)


@dataclass(frozen=True)
class WorkerRef:
    id: int
    name: str = field(compare=False)

    def __str__(self) -> str:
        return f"worker {self.id} ({self.name})"


@dataclass(frozen=True)
class LimitTarget:
    ref: LimitRef
    row: object
    """Tells apart two rows about one limit."""
    tasks: tuple[str, ...] = field(compare=False)

    @classmethod
    def of(cls, info: actors.LimitInfo) -> "LimitTarget":
        return cls(LimitRef.of(info), info.per_key, info.tasks)


@dataclass(frozen=True)
class ScheduleRef:
    name: str
    last_job: JobRef | None = field(default=None, compare=False)

    @classmethod
    def of(cls, info: actors.ScheduleInfo) -> "ScheduleRef":
        return cls(
            info.name, JobRef(info.last_job_id, info.task or "") if info.last_job_id else None
        )

    def __str__(self) -> str:
        return f"the schedule {self.name}"
