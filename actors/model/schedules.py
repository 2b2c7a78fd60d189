"""Schedules, as the store takes them and as users read about them."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from actors.model.recurrence import Cron, Interval
from actors.model.work import NewJob


class Definition(NamedTuple):
    """When a schedule ticks, and the job that each tick makes."""

    ticks: Cron | Interval
    job: NewJob


@dataclass(frozen=True, slots=True)
class ScheduleInfo:
    """A schedule as it was when it was read. `arguments` are plain JSON data."""

    name: str
    when: str | timedelta
    """A cron expression, or an interval."""
    tz: str | None
    """The zone of a cron expression."""
    task: str
    queue: str
    arguments: dict[str, Any]
    stored: bool
    """Whether it comes from `set_schedule`, which beats the code."""
    in_code: bool
    """Whether a live worker was given a schedule of this name."""
    paused: bool
    last_at: datetime | None
    last_job_id: int | None
    """The job of the tick at `last_at`."""
    next_at: datetime | None
    """None if it will not tick: it is paused, or is neither stored nor in code."""
