"""One job's page: why it waits, its facts, steps, log, failed attempts and children."""

from dataclasses import replace
from datetime import datetime

import actors
from actors import State
from actors.dashboard.feed import Feed
from actors.dashboard.grid import Column, Pane, Row, wrapped
from actors.dashboard.ink import STATE_STYLES, Line, ink, progress_bar
from actors.dashboard.views.base import View, error_line, field, long_field, text_pane, when
from actors.dashboard.views.job_lists import PAGE, jobs_pane
from actors.dashboard.views.job_log import JobLog
from actors.ops.figures import age, json_text, relative
from actors.ops.jobs import Listing, is_of_attempt, list_jobs
from actors.ops.steps import Entry, latest_and_open
from actors.ops.targets import JobRef

_MOST_TEXT = 20_000
_MOST_STEPS = 200


class JobPage(View):
    hints = "tab pane|z zoom|esc back"

    def __init__(self, job: JobRef) -> None:
        super().__init__()
        self.subject, self.id = job, job.id
        self.info: actors.JobInfo | None = None
        self.why = ""
        self.log = JobLog(job.id)
        self.children: Listing | None = None
        self.entries: list[Entry] = []
        self.values: dict[str, str] = {}
        self.absence = "Loading…"

    async def read(self, feed: Feed) -> None:
        job = feed.client.job(self.id)
        try:
            info = await job.info()
            why = "" if info.state.finished else await job.why()
            await self.log.read(feed.client)
        except actors.JobNotFound:
            self.info, self.absence = None, "This job has been pruned or purged."
            return
        self.children = await list_jobs(feed.client, PAGE, parent=info.id)
        self.entries = await latest_and_open(feed.client, info, _MOST_STEPS, 200)
        self.values = {"tags": ", ".join(info.tags)} if info.tags else {}
        self.values["arguments"] = json_text(info.arguments, _MOST_TEXT)
        if info.state is State.COMPLETED:
            self.values["result"] = json_text(info.result, _MOST_TEXT)
        self.info, self.why, self.subject = info, why, JobRef(info.id, info.task, info.state)

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        title, info, now = f"Job {self.id}", self.info, snapshot.at
        if info is None:
            return [Pane(title, (), (), self.absence)]
        panes = [text_pane(title, self._describe(info, now, width), weight=4)]
        if info.steps:
            panes.append(_steps(info, self.entries, now))
        if info.unread_signals:
            panes.append(_signals(info.unread_signals, now))
        if self.log.lines:
            panes.append(self.log.pane(width - 4))
        if failures := list(filter(is_of_attempt, info.errors)):
            attempts = _attempts(failures, now)
            self.cursors[attempts.title].find(attempts)
            error = failures[-1 - self.cursors[attempts.title].index]
            trace = text_pane("Traceback", _traceback(error.traceback or str(error), width - 4), 3)
            # The last lines of a traceback say the most.
            panes += [attempts, replace(trace, side=1, follows_end=True)]
        if self.children and self.children.jobs:
            panes.append(jobs_pane("Children", self.children, now))
        return panes

    def _describe(self, info: actors.JobInfo, now: datetime, width: int) -> list[Line]:
        lines = _identity(info)
        if self.why:
            lines += long_field("why", self.why, width, STATE_STYLES[info.state])
        if reasons := [error for error in info.errors if not is_of_attempt(error)]:
            last = reasons[-1]
            is_of_this_end = info.state in (State.DEAD, State.CANCELLED) and all(
                error.phase == "abort" for error in info.errors[info.errors.index(last) + 1 :]
            )
            lines += long_field(
                "ended by" if is_of_this_end else "earlier",
                f"{last} ({relative(last.at, now)})",
                width,
            )
        lines += _course(info, now)
        for name, text in self.values.items():
            lines += long_field(name, text, width)
        return lines


def _identity(info: actors.JobInfo) -> list[Line]:
    place = {"queue": info.queue, "key": info.key, "unique key": info.unique_key}
    place |= {"priority": str(info.priority or ""), "child of": str(info.parent_id or "")}
    history = f"  phase {info.phase}, attempts {info.attempts}, crashes {info.crashes}"
    where = ", ".join(f"{name} {value}" for name, value in place.items() if value)
    return [
        field("task", ink(info.task, "bold") + ink(f"  {where}")),
        field("state", ink(info.state, f"bold {STATE_STYLES[info.state]}") + ink(history)),
    ]


def _course(info: actors.JobInfo, now: datetime) -> list[Line]:
    lines = []
    if info.depends_on:
        lines.append(field("depends on", ink(", ".join(map(str, info.depends_on[:100])))))
    if progress := info.progress:
        shown = progress_bar(progress.done, progress.total) + ink(f" {progress.message}")
        lines.append(field("progress", shown))
    due = info.run_at if info.state is State.SCHEDULED else None
    times = {"created": info.created_at, "due": due, "started": info.started_at}
    times |= {"expires": info.expires_at, "finished": info.finished_at}
    return lines + [field(name, when(then, now)) for name, then in times.items() if then]


def _traceback(text: str, width: int) -> list[Line]:
    lines = []
    for line in text.rstrip().split("\n"):
        quiet = line.lstrip(" |").startswith(("File ", "Traceback "))
        lines += wrapped(line, width, "dim" if quiet else "none" if line[:1] == " " else "red")
    return lines


def _steps(info: actors.JobInfo, shown: list[Entry], now: datetime) -> Pane:
    """The newest first, so that a short pane shows where the workflow stands."""
    rows = [
        Row([ink(x.step.name), ink(x.step.kind, "dim"), _step_status(x.step, now), _outcome(x)])
        for x in reversed(shown)
    ]
    if more := len(info.steps) - len(shown):
        rows.append(Row([ink(f"… {more:,} more: actors show {info.id} --json", "dim"), [], [], []]))
    columns = [
        Column("", 24, grow=1),
        Column("kind", 7),
        Column("status", 20),
        Column("outcome", 15, grow=2),
    ]
    return Pane("Steps", columns, rows, weight=2)


def _outcome(entry: Entry) -> Line:
    return error_line(entry.outcome) if entry.error else ink(entry.outcome, "dim")


def _step_status(step: actors.StepInfo, now: datetime) -> Line:
    if step.ended_at:
        return ink(
            f"{step.state} {relative(step.ended_at, now)}",
            "red" if step.state == "failed" else "dim",
        )
    if step.due_at:
        return ink(f"open, due {relative(step.due_at, now)}", STATE_STYLES[State.WAITING])
    return ink(f"open for {age(step.at, now)}", STATE_STYLES[State.WAITING])


def _signals(signals: list[actors.SignalInfo], now: datetime) -> Pane:
    rows = [
        Row([ink(each.name), ink(f"{each.count:,}"), ink(relative(each.at, now))])
        for each in signals[:_MOST_STEPS]
    ]
    if more := len(signals) - len(rows):
        rows.append(Row([ink(f"… {more:,} more", "dim"), [], []]))
    columns = [Column("", 24, grow=1), Column("count", 7), Column("oldest", 20)]
    return Pane("Unread signals", columns, rows)


def _attempts(errors: list[actors.ErrorInfo], now: datetime) -> Pane:
    rows = [
        Row(
            [
                ink(f"{x.phase} {x.attempt}"),
                ink(age(x.at, now)),
                ink(" ") + error_line(str(x)),
            ]
        )
        for x in reversed(errors)
    ]
    columns = [Column("", 22), Column("ago", 5, right=True), Column(" error", 20, grow=1)]
    return Pane("Failed attempts", columns, rows)
