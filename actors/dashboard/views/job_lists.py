"""Lists of the jobs that match filters."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import actors
from actors import State
from actors.dashboard.feed import Feed
from actors.dashboard.grid import Column, Pane, Row
from actors.dashboard.ink import STATE_STYLES, ink
from actors.dashboard.views.base import View, error_line
from actors.ops.figures import age
from actors.ops.jobs import Listing, list_jobs, summarize
from actors.ops.targets import JobRef

PAGE = 100
_NOT_ALL = "Only the newest were searched; add a state= or a task=."

Filters = dict[str, Any]


class JobList(View):
    hints = "s state|n older|esc back"

    def __init__(self, filters: Filters) -> None:
        super().__init__()
        self.filters = dict(filters)
        self.before: int | None = None
        self.listing: Listing | None = None

    async def read(self, feed: Feed) -> None:
        filters, before = self.filters, self.before
        listing = await list_jobs(feed.client, PAGE, before, **filters)
        if (filters, before) == (self.filters, self.before):
            self.listing = listing

    def press(self, key: str) -> bool:
        if key == "s":
            order = [None, *State, None]
            state = order[order.index(self.filters.get("state")) + 1]
            self.filters, self.before = self.filters | {"state": state}, None
        elif key == "n":
            self.before = self.listing.older if self.listing else None
        else:
            return False
        self.listing = None
        self.cursors.clear()
        return True

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        return [jobs_pane(_title(self.filters), self.listing, snapshot.at)]


class Matches(View):
    """A pane for each of several searches that finds something, and for a job with this id."""

    hints = "tab pane|esc back"

    def __init__(self, searches: Sequence[Filters], nothing: str, job_id: int = 0) -> None:
        super().__init__()
        self.searches, self.nothing, self.job_id = searches, nothing, job_id
        self.found: dict[str, Listing] | None = None

    async def read(self, feed: Feed) -> None:
        found = {}
        if self.job_id:
            found["By id"] = Listing(await summarize(feed.client, self.job_id), None, False)
        for filters in self.searches:
            found[_title(filters)] = await list_jobs(feed.client, PAGE, **filters)
        self.found = found

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        if self.found is None:
            return [Pane("Jobs", (), (), "Searching…")]
        panes = [jobs_pane(title, x, snapshot.at) for title, x in self.found.items() if x.jobs]
        is_cut_short = any(listing.is_cut_short for listing in self.found.values())
        nothing = f"{self.nothing} {_NOT_ALL if is_cut_short else ''}"
        return panes or [Pane("Jobs", (), (), nothing)]


def _title(filters: Filters) -> str:
    parts = ", ".join(f"{name} {value}" for name, value in filters.items() if name != "state")
    jobs = f"{(filters.get('state') or 'all').capitalize()} jobs"
    return f"{jobs} of {parts}" if parts else jobs


def jobs_pane(title: str, listing: Listing | None, now: datetime) -> Pane:
    rows = []
    for job in listing.jobs if listing else ():
        cells = [
            ink(f"{job.id} ", "dim") + ink(job.task),
            ink(job.state, STATE_STYLES[job.state]),
            ink(str(job.failures)),
            ink(age(job.created_at, now)),
            ink(" ") + (error_line(str(job.error)) if job.error else ink(job.arguments, "dim")),
        ]
        rows.append(Row(cells, JobRef(job.id, job.task, job.state)))
    columns = [
        Column("", 24, grow=1),
        Column("state", 9),
        Column("fails", 5, right=True),
        Column("age", 5, right=True),
        Column(" error or arguments", 20, grow=3),
    ]
    note = "there may be older ones" if listing and listing.older else ""
    empty = "None among these jobs; n goes on to older ones." if note else "No such jobs."
    return Pane(title, columns, rows, "Loading…" if listing is None else empty, note)
