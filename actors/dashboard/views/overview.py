"""The first screen."""

from datetime import datetime
from typing import NamedTuple

import actors
from actors import State, StepKind
from actors.dashboard.feed import Feed
from actors.dashboard.grid import Column, Pane, Row
from actors.dashboard.ink import STATE_STYLES, ink
from actors.dashboard.views import holds, overview_panes
from actors.dashboard.views.base import View
from actors.ops.figures import age, relative
from actors.ops.holds import Sharers, read_sharers
from actors.ops.jobs import visit_jobs
from actors.ops.targets import JobRef

_MOST_WAITING = 20
_WAITS = {StepKind.RECEIVE: "signal", StepKind.SLEEP: "sleep"}


class _Waiting(NamedTuple):
    job: JobRef
    step: actors.StepInfo


class Overview(View):
    hints = "tab pane|z zoom|t by task"

    def __init__(self) -> None:
        super().__init__()
        self.by_task = False
        self.sharers: Sharers = {}
        self.dead: list[actors.ErrorGroup] = []
        self.waiting: list[_Waiting] = []

    async def read(self, feed: Feed) -> None:
        """Each of these is read only when the snapshot shows that there is something to find."""
        assert feed.snapshot
        self.dead = await feed.client.error_groups() if feed.snapshot.counts[State.DEAD] else []
        self.sharers = await read_sharers(feed.client, feed.snapshot.holds)
        is_any_unseen = feed.snapshot.counts[State.WAITING] > len(feed.snapshot.waiting)
        self.waiting = await _find_waiting(feed.client) if is_any_unseen else []

    def press(self, key: str) -> bool:
        self.by_task ^= key == "t"
        return key == "t"

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        badges = holds.badges(snapshot, self.sharers)
        return [
            overview_panes.lanes(snapshot, badges, width, by_task=self.by_task),
            holds.held(snapshot, self.sharers),
            overview_panes.workers(snapshot, width),
            overview_panes.running(snapshot),
            overview_panes.dead(self.dead, snapshot),
            *([_waiting_pane(self.waiting, snapshot.at)] if self.waiting else []),
        ]


async def _find_waiting(client: actors.Client) -> list[_Waiting]:
    """Workflows in a receive or a sleep. Those that wait for children show above the children."""
    found = []

    def visit(job: actors.JobInfo) -> None:
        if waits := [step for step in job.steps if step.kind in _WAITS and not step.ended_at]:
            found.append(_Waiting(JobRef(job.id, job.task, job.state), waits[0]))

    await visit_jobs(client, visit, _MOST_WAITING, state=State.WAITING)
    return found


def _waiting_pane(waiting: list[_Waiting], now: datetime) -> Pane:
    rows = []
    for job, step in waiting:
        cells = [
            ink(job.task),
            ink(str(job.id), "dim"),
            ink(age(step.at, now)),
            ink(f" {_WAITS[step.kind]} ", "dim") + ink(step.name, STATE_STYLES[State.WAITING]),
            ink(relative(step.due_at, now) if step.due_at else ""),
        ]
        rows.append(Row(cells, job))
    columns = [
        Column("", 22, grow=1),
        Column("job", 8, right=True),
        Column("for", 5, right=True),
        Column(" on", 22, grow=1),
        Column("due", 9, right=True),
    ]
    return Pane("Waiting", columns, rows, side=1)
