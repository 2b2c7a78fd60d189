"""Every schedule, with its last and next tick."""

from datetime import datetime
from functools import partial

import actors
from actors.dashboard.feed import Feed
from actors.dashboard.grid import Column, Pane, Row
from actors.dashboard.ink import Line, ink
from actors.dashboard.views.base import View
from actors.ops.figures import relative
from actors.ops.schedules import source, timing
from actors.ops.targets import ScheduleRef


class Schedules(View):
    found: list[actors.ScheduleInfo] | None = None

    async def read(self, feed: Feed) -> None:
        self.found = await feed.client.schedules()

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        rows = [Row(partial(_cells, x, snapshot.at), ScheduleRef.of(x)) for x in self.found or ()]
        columns = [
            Column("", 18, grow=1),
            Column("when", 18, grow=1),
            Column("task", 14, grow=1),
            Column("last", 9, right=True),
            Column("next", 11, right=True),
            Column(" at", 20, optional=True),
            Column("from", 17, optional=True),
        ]
        empty = "Loading…" if self.found is None else "There are no schedules."
        return [Pane("Schedules", columns, rows, empty)]


def _cells(schedule: actors.ScheduleInfo, now: datetime) -> list[Line]:
    if schedule.next_at:
        next_tick = ink(relative(schedule.next_at, now))
    else:
        next_tick = ink("■ paused", "magenta") if schedule.paused else ink("■ no worker", "red")
    return [
        ink(schedule.name, "bold"),
        ink(timing(schedule)),
        ink(schedule.task),
        ink(relative(schedule.last_at, now) if schedule.last_at else "never", "dim"),
        next_tick,
        ink(
            f" {schedule.next_at.astimezone():%Y-%m-%d %H:%M:%S}" if schedule.next_at else "", "dim"
        ),
        ink(source(schedule), "dim"),
    ]
