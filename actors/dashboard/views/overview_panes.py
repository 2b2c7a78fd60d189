"""The first screen's panes of queues, workers, running jobs and dead jobs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from rich.filesize import decimal

import actors
from actors import State
from actors.dashboard.grid import Column, Pane, Row
from actors.dashboard.ink import (
    ACCENT,
    FAINT,
    STATE_STYLES,
    Line,
    bar,
    count,
    ink,
    join,
    progress_bar,
)
from actors.dashboard.views.base import error_line
from actors.ops.figures import age, number
from actors.ops.jobs import group_error
from actors.ops.targets import DeadGroup, JobRef, Scope, WorkerRef
from actors.spelling import plural

_STATE_TITLES = dict(
    zip(State, ["sched", "block", "pend", "run", "wait", "done", "dead", "canc"], strict=True)
)


def lanes(
    snapshot: actors.Snapshot, badges: Mapping[Scope, Line], width: int, *, by_task: bool
) -> Pane:
    roomy = width >= 100
    figure = 6 if roomy else 5
    name_width = width - (81 if roomy else 59)

    def row(name: Line, scope: Scope, members: Sequence[actors.LaneCounts], style: str) -> Row:
        totals = ((state, sum(lane.counts[state] for lane in members)) for state in State)
        oldest = min((x.oldest_pending for x in members if x.oldest_pending), default=None)
        whole = Scope(members[0].queue, members[0].task) if len(members) == 1 else scope
        badge = next((badges[held] for held in badges if held.covers(whole)), [])
        if badge and not roomy:
            name = [*name, badge[0]._replace(text=" ■")]
        counts = (count(total, f"{style} {STATE_STYLES[state]}") for state, total in totals)
        return Row([name, *counts, ink(age(oldest, snapshot.at)), ink(" ") + badge], scope)

    groups = defaultdict(list)
    for lane in sorted(snapshot.lanes, key=lambda lane: (lane.queue, lane.task)):
        groups[lane.task if by_task else lane.queue].append(lane)
    rows = []
    for name, members in sorted(groups.items()):
        scope = Scope(task=name) if by_task else Scope(queue=name)
        labels = [lane.queue if by_task else lane.task for lane in members]
        # A narrow screen is usually a short one too, so a lone member shares its group's row.
        if not roomy and len(members) == 1 and len(f"{name} {labels[0]}") <= name_width:
            rows.append(row(ink(name, "bold") + ink(f" {labels[0]}"), scope, members, "bold"))
            continue
        rows.append(row(ink(_tail(name, name_width), "bold"), scope, members, "bold"))
        for lane, label in zip(members, labels, strict=True):
            line = ink("└ " if lane is members[-1] else "├ ", FAINT) + ink(
                _tail(label, name_width - 2)
            )
            rows.append(row(line, Scope(lane.queue, lane.task), [lane], ""))
    columns = [
        Column("", 12, grow=1),
        *(Column(title, figure, right=True) for title in _STATE_TITLES.values()),
        Column("oldest", 6, right=True),
        *([Column(" held", 13)] if roomy else []),
    ]
    return Pane("Tasks" if by_task else "Queues", columns, rows, "No jobs yet.", weight=2)


def _tail(name: str, width: int) -> str:
    """A task's function says more than its module, so a long name loses its start."""
    width = max(width, 12)
    return name if len(name) <= width else f"…{name[1 - width :]}"


def channel(actor: actors.ActorInfo | None) -> Line:
    if actor is None:
        return []
    style = "red" if actor.fill >= actor.capacity > 0 else "none" if actor.fill else "dim"
    fill, capacity, batch = (
        f"{value / 1000:.0f}k" if value >= 1000 else value
        for value in (actor.fill, actor.capacity, actor.batch)
    )
    return ink(f"{fill}/{capacity}", style) + ink(f" x{batch}", ACCENT)


def workers(snapshot: actors.Snapshot, width: int) -> Pane:
    names = list(dict.fromkeys(name for worker in snapshot.workers for name in worker.actors))
    gauge = 10 if width >= 100 else 0
    rows = []
    for worker in sorted(snapshot.workers, key=lambda worker: (not worker.alive, worker.id)):
        silence = (snapshot.at - worker.heartbeat_at).total_seconds()
        health = "red" if not worker.alive else "yellow" if silence > worker.lease / 2 else "green"
        slots = ink(f"{number(worker.running)}/{number(worker.concurrency)} ")
        mark = ink("● " if worker.alive else "○ silent ", health)
        if worker.alive and worker.draining:
            mark = ink("○ draining ", "yellow")
        cells = [
            mark + ink(f"{worker.id} ", "dim") + ink(worker.name),
            slots + bar(worker.running, worker.concurrency, gauge, ACCENT),
            ink(age(worker.heartbeat_at, snapshot.at), "none" if health == "green" else health),
            *(channel(worker.actors.get(name)) for name in names),
        ]
        rows.append(Row(cells, WorkerRef(worker.id, worker.name)))
    columns = [
        Column("", 12, grow=1),
        Column("slots " + " " * gauge, 8 + gauge + gauge // 5, right=True),
        Column("beat", 5, right=True),
        *(Column(name.split()[-1].split("_")[-1], 11, right=True) for name in names),
    ]
    note = "channel fill/capacity, x batch size" if rows else ""
    return Pane("Workers", columns, rows, "No worker is running.", note)


def running(snapshot: actors.Snapshot) -> Pane:
    jobs = {job.id: job for job in (*snapshot.waiting, *snapshot.running)}
    children = defaultdict(list)
    # The longest-running first: they are the ones in doubt, and they stay put on screen.
    for job in sorted(jobs.values(), key=lambda job: (job.started_at or snapshot.at, job.id)):
        children[job.parent_id if job.parent_id in jobs else None].append(job)

    def walk() -> Iterator[Row]:
        # A stack of our own, since a tree may be deeper than Python's.
        stack = [(job, "", "") for job in reversed(children[None])]
        while stack:
            job, branch, indent = stack.pop()
            yield _active(job, branch[-12:], snapshot.at)
            for place, child in enumerate(reversed(children[job.id])):
                twig, trunk = ("├ ", "│ ") if place else ("└ ", "  ")
                stack.append((child, indent + twig, indent + trunk))

    columns = [
        Column("", 22, grow=1),
        Column("job", 8, right=True),
        Column("try", 3, right=True),
        Column("for", 5, right=True),
        Column(" progress", 18),
        Column("", 12, grow=1, optional=True),
    ]
    total = snapshot.counts[State.RUNNING]
    note = f"{total:,} running" if total > len(snapshot.running) else ""
    return Pane("Running", columns, list(walk()), "Nothing is running.", note, side=1, weight=2)


def _active(job: actors.ActiveJob, branch: str, now: datetime) -> Row:
    progress, message = [], ""
    if job.state is State.WAITING and not job.children:  # A workflow, which spawned nothing.
        progress = ink("suspended", STATE_STYLES[State.WAITING])
        message = f"calls left: {number(job.children_left)}"
    elif job.state is State.WAITING:
        ended = job.children - job.children_left
        progress = progress_bar(ended, job.children, STATE_STYLES[State.WAITING])
        message = f"{number(ended)}/{number(job.children)} children"
    elif job.progress:
        progress = progress_bar(job.progress.done, job.progress.total)
        message = job.progress.message
    name = ink(branch, FAINT) + ink(job.task, "bold" if job.state is State.WAITING else "none")
    cells = [
        join([name, ink(job.key or "", "dim")]),
        ink(str(job.id), "dim"),
        ink(str(job.attempt), "yellow" if job.attempt > 1 else "dim"),
        ink(age(job.started_at, now)),
        ink(" ") + progress,
        ink(message, "dim"),
    ]
    return Row(cells, JobRef(job.id, job.task, job.state))


def dead(groups: Sequence[actors.ErrorGroup], snapshot: actors.Snapshot) -> Pane:
    rows = []
    for group in groups:
        cells = [
            ink(group.task),
            ink(number(group.count), "bold red"),
            ink(age(group.last_at, snapshot.at)),
            ink(" ") + error_line(group_error(group)),
        ]
        rows.append(Row(cells, DeadGroup(group.id, group)))
    columns = [
        Column("", 18, grow=1),
        Column("jobs", 5, right=True),
        Column("last", 5, right=True),
        Column(" error", 20, grow=6),
    ]
    note = ""
    if jobs := snapshot.counts[State.DEAD]:
        note = f"{plural(jobs, 'job')}, about {decimal(snapshot.dead_bytes, precision=0)}"
    return Pane("Dead", columns, rows, "No dead jobs.", note, side=1)
