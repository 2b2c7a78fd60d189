"""The screens that a user moves between. Each reads what it needs and lists its panes."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable
from datetime import datetime

import actors
from actors import State
from actors.dashboard import overview
from actors.dashboard.actions import JobRef, Scope, WorkerRef
from actors.dashboard.feed import DEAD_PER_LANE, DeadGroup, Feed, ListedJob, list_jobs
from actors.dashboard.grid import Column, Cursor, Pane, Row, wrapped
from actors.dashboard.ink import ACCENT, STATE_STYLES, Line, age, bar, ink, progress_bar
from actors.step_report import latest_and_open

PAGE = 100
_MOST_TEXT = 20_000
_MOST_STEPS = 200

KEYS = {
    "↑ ↓  j k": "Move. Also PgUp, PgDn, Home and End.",
    "tab ← →  1-5": "Go to another pane.",
    "z": "Zoom the pane to the whole screen, and back.",
    "t": "Group the counts by task, or by queue.",
    "enter": "Open the selected job, worker, or list of jobs.",
    "s  n": "In a list of jobs: the next state; older jobs.",
    "esc": "Go back.",
    "c": "Cancel the job, or all unfinished jobs of the row. Asks first.",
    "r": "Replay the job, or the dead jobs of the row. Asks first.",
    "p  u": "Pause or resume the queue, task or key.",
    "q": "Quit.",
}


class View:
    hints = "↑↓ move|tab pane|enter open|c cancel|r replay|esc back"
    # What keys act on when no row is selected.
    subject: Hashable = None

    def __init__(self) -> None:
        self.focus = 0
        self.zoomed = False
        self.cursors: defaultdict[str, Cursor] = defaultdict(Cursor)

    async def read(self, client: actors.Client) -> None:
        """Fetch whatever the snapshot does not hold."""

    def press(self, key: str) -> bool:
        """Handle a key of this view's own, and say whether it was one."""
        return False

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        """`width` is that of the left side. There is at least one pane."""
        raise NotImplementedError


class Overview(View):
    hints = "tab pane|enter open|c cancel|r replay|p pause|u resume|z zoom|t by task"
    by_task = False

    def press(self, key: str) -> bool:
        self.by_task ^= key == "t"
        return key == "t"

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        return [
            overview.lanes(snapshot, width, by_task=self.by_task),
            overview.held(snapshot),
            overview.workers(snapshot, width),
            overview.running(snapshot),
            overview.dead(feed.dead, snapshot.at),
        ]


class Help(View):
    hints = "esc back"

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        return [_text("Keys", (ink(f"{k:14}", ACCENT) + ink(v) for k, v in KEYS.items()))]


class JobList(View):
    hints = "enter open|s state|n older|c cancel|r replay|esc back"

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.scope = scope
        self.state = State.PENDING if scope.reason else None
        self.before: int | None = None
        self.jobs: list[ListedJob] | None = None

    async def read(self, client: actors.Client) -> None:
        queue, task, key = self.scope.parts
        state, before = self.state, self.before
        jobs = await list_jobs(
            client, state=state, queue=queue, task=task, key=key, limit=PAGE, before=before
        )
        if (state, before) == (self.state, self.before):
            self.jobs = jobs

    def press(self, key: str) -> bool:
        if key == "s":
            order = [None, *State, None]
            self.state, self.before = order[order.index(self.state) + 1], None
        elif key == "n":
            self.before = self.jobs[-1].id if self.jobs and len(self.jobs) == PAGE else None
        else:
            return False
        self.jobs = None
        self.cursors.clear()
        return True

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        title = f"{(self.state or 'all').capitalize()} jobs of {self.scope}"
        return [_jobs(title, self.jobs, snapshot.at)]


class DeadList(View):
    hints = "↑↓ move|enter open|r replay|esc back"

    def __init__(self, group: DeadGroup) -> None:
        super().__init__()
        self.group = group
        self.jobs: list[ListedJob] | None = None

    async def read(self, client: actors.Client) -> None:
        queue, task, ids = self.group.queue, self.group.task, set(self.group.ids)
        jobs = await list_jobs(
            client,
            state=State.DEAD,
            queue=queue,
            task=task,
            limit=DEAD_PER_LANE,
            before=max(ids) + 1,
        )
        self.jobs = [job for job in jobs if job.id in ids]

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        return [_jobs("Dead jobs", self.jobs, snapshot.at)]


class JobPage(View):
    def __init__(self, job: JobRef) -> None:
        super().__init__()
        self.subject = self.job = job
        self.info: actors.JobInfo | None = None
        self.children: list[ListedJob] = []
        self.values: dict[str, str] = {}
        self.absence = "Loading…"
        # The last lines of a traceback say the most.
        self.cursors["Traceback"].index = _MOST_TEXT

    async def read(self, client: actors.Client) -> None:
        try:
            info = await client.job(self.job.id).info()
        except actors.JobNotFound:
            self.info, self.absence = None, "This job has been pruned or purged."
            return
        self.children = await list_jobs(client, parent=info.id, limit=PAGE)
        self.values = {"arguments": _json(info.arguments)}
        if info.state is State.COMPLETED:
            self.values["result"] = _json(info.result)
        self.info = info

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        title, info = f"Job {self.job.id}", self.info
        if info is None:
            return [Pane(title, (), (), self.absence)]
        lines = _facts(info, snapshot.at)
        for name, text in self.values.items():
            for place, line in enumerate(wrapped(text, width - 15)):
                lines.append(_field("" if place else name, line))
        panes = [_text(title, lines, weight=3)]
        if info.steps:
            panes.append(_steps(info, snapshot.at))
        if info.unread_signals:
            panes.append(_signals(info.unread_signals, snapshot.at))
        if info.errors:
            attempts = _attempts(info.errors, snapshot.at)
            self.cursors[attempts.title].find(attempts)
            error = info.errors[-1 - self.cursors[attempts.title].index]
            trace = _traceback(error.traceback or str(error), width - 4)
            panes += [attempts, _text("Traceback", trace, side=1, weight=3)]
        if self.children:
            panes.append(_jobs("Children", self.children, snapshot.at))
        return panes


class WorkerPage(View):
    hints = "↑↓ scroll|esc back"

    def __init__(self, worker: WorkerRef) -> None:
        super().__init__()
        self.id = worker.id

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        title, now = f"Worker {self.id}", snapshot.at
        worker = next((each for each in snapshot.workers if each.id == self.id), None)
        if worker is None:
            return [Pane(title, (), (), "This worker has left.")]
        fields = {
            "name": ink(worker.name, "bold"),
            "started": _when(worker.started_at, now),
            "heartbeat": _when(worker.heartbeat_at, now) + ink(f", lease {worker.lease:g}s"),
            "slots": ink(f"{worker.running} of {worker.concurrency} in use"),
            "attempts": ink(f"{worker.succeeded:,} succeeded, {worker.failed:,} failed"),
            "queues": ink(", ".join(worker.queues or ["all"])),
        }
        lines = [_field(name, value, 14) for name, value in fields.items()]
        lines += [_field(name, overview.channel(x), 14) for name, x in worker.actors.items()]
        for name, value in worker.pressure.items():
            lines.append(
                _field("pressure", bar(value, 1, 12, "yellow") + ink(f" {value:.0%} {name}"), 14)
            )
        lines += [_field("" if n else "tasks", ink(x), 14) for n, x in enumerate(worker.tasks)]
        return [_text(title, lines)]


def view_of(target: object) -> View | None:
    match target:
        case Scope():
            return JobList(target)
        case DeadGroup(ids=(only,)):
            return JobPage(JobRef(only, target.task))
        case DeadGroup():
            return DeadList(target)
        case JobRef():
            return JobPage(target)
        case WorkerRef():
            return WorkerPage(target)
    return None


def _text(title: str, lines: Iterable[Line], side: int = 0, weight: int = 1) -> Pane:
    return Pane(title, (), [Row([line]) for line in lines], side=side, weight=weight)


def _field(name: str, value: Line, width: int = 11) -> Line:
    return ink(f"{name:{width}}", "dim") + value


def _json(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    if len(text) > _MOST_TEXT:
        return f"{text[:_MOST_TEXT]}\n… {len(text) - _MOST_TEXT:,} more characters"
    return text if len(text) <= 60 else json.dumps(value, ensure_ascii=False, indent=2)


def _relative(then: datetime, now: datetime) -> str:
    return f"in {age(now, then)}" if then > now else f"{age(then, now)} ago"


def _when(then: datetime, now: datetime) -> Line:
    return ink(f"{then.astimezone():%Y-%m-%d %H:%M:%S}") + ink(f"  {_relative(then, now)}", "dim")


def _facts(info: actors.JobInfo, now: datetime) -> list[Line]:
    place = {"queue": info.queue, "key": info.key, "unique key": info.unique_key}
    place |= {"priority": str(info.priority or ""), "child of": str(info.parent_id or "")}
    history = f"  phase {info.phase}, attempts {info.attempts}, crashes {info.crashes}"
    where = ", ".join(f"{name} {value}" for name, value in place.items() if value)
    lines = [
        _field("task", ink(info.task, "bold") + ink(f"  {where}")),
        _field("state", ink(info.state, f"bold {STATE_STYLES[info.state]}") + ink(history)),
    ]
    if progress := info.progress:
        shown = progress_bar(progress.done, progress.total) + ink(f" {progress.message}")
        lines.append(_field("progress", shown))
    due = info.run_at if info.state is State.SCHEDULED else None
    times = {"created": info.created_at, "due": due, "started": info.started_at}
    times["finished"] = info.finished_at
    return lines + [_field(name, _when(then, now)) for name, then in times.items() if then]


def _traceback(text: str, width: int) -> list[Line]:
    lines = []
    for line in text.rstrip().split("\n"):
        quiet = line.lstrip(" |").startswith(("File ", "Traceback "))
        lines += wrapped(line, width, "dim" if quiet else "none" if line[:1] == " " else "red")
    return lines


def _steps(info: actors.JobInfo, now: datetime) -> Pane:
    """The newest first, so that a short pane shows where the workflow stands."""
    shown = latest_and_open(info.steps, _MOST_STEPS)
    rows = [
        Row([ink(step.name), ink(step.kind, "dim"), _step_status(step, now)])
        for step in reversed(shown)
    ]
    if more := len(info.steps) - len(shown):
        rows.append(Row([ink(f"… {more:,} more: actors show {info.id} --json", "dim"), [], []]))
    columns = [Column("", 24, grow=1), Column("kind", 7), Column("status", 20)]
    return Pane("Steps", columns, rows, weight=2)


def _step_status(step: actors.StepInfo, now: datetime) -> Line:
    if step.ended_at:
        return ink(f"ended {_relative(step.ended_at, now)}", "dim")
    if step.due_at:
        return ink(f"open, due {_relative(step.due_at, now)}", STATE_STYLES[State.WAITING])
    return ink(f"open for {age(step.at, now)}", STATE_STYLES[State.WAITING])


def _signals(signals: list[actors.SignalInfo], now: datetime) -> Pane:
    rows = [
        Row([ink(each.name), ink(f"{each.count:,}"), ink(_relative(each.at, now))])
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
                ink(" ") + overview.error_line(str(x)),
            ]
        )
        for x in reversed(errors)
    ]
    columns = [Column("", 22), Column("ago", 5, right=True), Column(" error", 20, grow=1)]
    return Pane("Attempts", columns, rows)


def _jobs(title: str, jobs: list[ListedJob] | None, now: datetime) -> Pane:
    rows = []
    for job in jobs or ():
        cells = [
            ink(f"{job.id} ", "dim") + ink(job.task),
            ink(job.state, STATE_STYLES[job.state]),
            ink(str(job.attempts)),
            ink(age(job.created_at, now)),
            ink(" ") + (overview.error_line(job.error) if job.error else ink(job.glimpse, "dim")),
        ]
        rows.append(Row(cells, JobRef(job.id, job.task)))
    columns = [
        Column("", 24, grow=1),
        Column("state", 9),
        Column("try", 3, right=True),
        Column("age", 5, right=True),
        Column(" error or arguments", 20, grow=3),
    ]
    return Pane(title, columns, rows, "Loading…" if jobs is None else "No such jobs.")
