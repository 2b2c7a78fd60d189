"""One worker's page."""

import actors
from actors.dashboard.feed import Feed
from actors.dashboard.grid import Pane
from actors.dashboard.ink import bar, ink
from actors.dashboard.views.base import View, field, text_pane, when
from actors.dashboard.views.overview_panes import channel
from actors.ops.targets import WorkerRef


class WorkerPage(View):
    def __init__(self, worker: WorkerRef) -> None:
        super().__init__()
        self.subject, self.id = worker, worker.id

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        title, now = f"Worker {self.id}", snapshot.at
        worker = next((each for each in snapshot.workers if each.id == self.id), None)
        if worker is None:
            return [Pane(title, (), (), "This worker has left.")]
        status = ink("alive", "green")
        if not worker.alive:
            status = ink("silent: its lease has run out", "red")
        elif worker.draining:
            status = ink("draining: it takes no new jobs, and then stops", "yellow")
        fields = {
            "name": ink(worker.name, "bold"),
            "status": status,
            "started": when(worker.started_at, now),
            "heartbeat": when(worker.heartbeat_at, now) + ink(f", lease {worker.lease:g}s"),
            "slots": ink(f"{worker.running} of {worker.concurrency} in use"),
            "attempts": ink(f"{worker.succeeded:,} succeeded, {worker.failed:,} failed"),
            "queues": ink(", ".join(worker.queues or ["all"])),
        }
        lines = [field(name, value, 14) for name, value in fields.items()]
        lines += [field(name, channel(x), 14) for name, x in worker.actors.items()]
        for name, value in worker.pressure.items():
            gauge = bar(value, 1, 12, "yellow") + ink(f" {value:.0%} {name}")
            lines.append(field("pressure", gauge, 14))
        lines += [field("" if n else "tasks", ink(x), 14) for n, x in enumerate(worker.tasks)]
        return [text_pane(title, lines)]
