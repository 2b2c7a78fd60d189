"""Lists of jobs: those that match filters, and those that died of one error."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import actors
from actors import State
from actors.dashboard.feed import DEAD_PER_LANE, DeadGroup, Feed, ListedJob, abridge, list_jobs
from actors.dashboard.grid import Column, Pane, Row
from actors.dashboard.ink import STATE_STYLES, age, ink
from actors.dashboard.targets import JobRef
from actors.dashboard.views.base import View, error_line

PAGE = 100
# A search may read every stored job, and so must not come round again soon.
_LONGEST_REST = 120.0

Filters = dict[str, Any]


class JobList(View):
    hints = "s state|n older|esc back"
    longest_rest = _LONGEST_REST

    def __init__(self, filters: Filters) -> None:
        super().__init__()
        self.filters = dict(filters)
        self.before: int | None = None
        self.jobs: list[ListedJob] | None = None

    async def read(self, feed: Feed) -> None:
        filters, before = self.filters, self.before
        jobs = await list_jobs(feed.client, limit=PAGE, before=before, **filters)
        if (filters, before) == (self.filters, self.before):
            self.jobs = jobs

    def press(self, key: str) -> bool:
        if key == "s":
            order = [None, *State, None]
            state = order[order.index(self.filters.get("state")) + 1]
            self.filters, self.before = self.filters | {"state": state}, None
        elif key == "n":
            self.before = self.jobs[-1].id if self.jobs and len(self.jobs) == PAGE else None
        else:
            return False
        self.jobs = None
        self.cursors.clear()
        return True

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        return [jobs_pane(_title(self.filters), self.jobs, snapshot.at)]


class Matches(View):
    """A pane for each of several searches that finds something, and for a job with this id."""

    hints = "tab pane|esc back"
    longest_rest = _LONGEST_REST

    def __init__(self, searches: Sequence[Filters], nothing: str, job_id: int = 0) -> None:
        super().__init__()
        self.searches, self.nothing, self.job_id = searches, nothing, job_id
        self.found: dict[str, list[ListedJob]] | None = None

    async def read(self, feed: Feed) -> None:
        found = {}
        if self.job_id:
            with suppress(actors.JobNotFound):
                found["By id"] = [abridge(await feed.client.job(self.job_id).info())]
        for filters in self.searches:
            found[_title(filters)] = await list_jobs(feed.client, limit=PAGE, **filters)
        self.found = found

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        if self.found is None:
            return [Pane("Jobs", (), (), "Searching…")]
        panes = [jobs_pane(title, jobs, snapshot.at) for title, jobs in self.found.items() if jobs]
        return panes or [Pane("Jobs", (), (), self.nothing)]


class DeadList(View):
    def __init__(self, group: DeadGroup) -> None:
        super().__init__()
        self.group = group
        self.jobs: list[ListedJob] | None = None

    async def read(self, feed: Feed) -> None:
        queue, task, ids = self.group.queue, self.group.task, set(self.group.ids)
        jobs = await list_jobs(
            feed.client,
            state=State.DEAD,
            queue=queue,
            task=task,
            limit=DEAD_PER_LANE,
            before=max(ids) + 1,
        )
        self.jobs = [job for job in jobs if job.id in ids]

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        return [jobs_pane("Dead jobs", self.jobs, snapshot.at)]


def _title(filters: Filters) -> str:
    parts = ", ".join(f"{name} {value}" for name, value in filters.items() if name != "state")
    jobs = f"{(filters.get('state') or 'all').capitalize()} jobs"
    return f"{jobs} of {parts}" if parts else jobs


def jobs_pane(title: str, jobs: list[ListedJob] | None, now: datetime) -> Pane:
    rows = []
    for job in jobs or ():
        cells = [
            ink(f"{job.id} ", "dim") + ink(job.task),
            ink(job.state, STATE_STYLES[job.state]),
            ink(str(job.attempts)),
            ink(age(job.created_at, now)),
            ink(" ") + (error_line(job.error) if job.error else ink(job.glimpse, "dim")),
        ]
        rows.append(Row(cells, JobRef(job.id, job.task, job.state)))
    columns = [
        Column("", 24, grow=1),
        Column("state", 9),
        Column("try", 3, right=True),
        Column("age", 5, right=True),
        Column(" error or arguments", 20, grow=3),
    ]
    note = "there may be older ones" if len(rows) == PAGE else ""
    return Pane(title, columns, rows, "Loading…" if jobs is None else "No such jobs.", note)
