"""Schedules in words."""

from datetime import timedelta

import actors


def timing(schedule: actors.ScheduleInfo) -> str:
    if not isinstance(schedule.when, timedelta):
        return f"{schedule.when} {schedule.tz}"
    seconds = schedule.when.total_seconds()
    for unit, size in ("d", 86400), ("h", 3600), ("m", 60):
        if seconds % size == 0:
            return f"every {seconds / size:.0f}{unit}"
    return f"every {seconds:.12g}s"


def source(schedule: actors.ScheduleInfo) -> str:
    if schedule.stored:
        return "stored, over code" if schedule.in_code else "stored"
    return "code"
