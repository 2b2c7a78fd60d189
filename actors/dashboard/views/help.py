"""The list of keys."""

import actors
from actors.dashboard.feed import Feed
from actors.dashboard.grid import Pane
from actors.dashboard.ink import ACCENT, ink
from actors.dashboard.views.base import View, text_pane

_KEYS = {
    "↑ ↓  j k": "Move. Also PgUp, PgDn, Home and End.",
    "tab ← →  1-9": "Go to another pane.",
    "z": "Zoom the pane to the whole screen, and back.",
    "enter  esc": "Open the selected row; go back.",
    "/": "Search by id, key, tag or error.",
    "L  S": "Show the limits; the schedules.",
    "t": "Group the counts by task, or by queue.",
    "s  n": "In a list of jobs: the next state; older jobs.",
    "c": "Cancel the job, or all unfinished jobs of the row.",
    "r": "Replay the job, or the dead jobs of the row.",
    "x": "Run the delayed job, or the schedule, now.",
    "p": "Pause the queue, task, key or schedule.",
    "o": "Override the rate or cap of the limit, queue or task.",
    "u": "Undo a pause, or an override.",
    "d": "Drain the worker: it finishes its jobs, and stops.",
    "q": "Quit.",
}
_PROMISE = "Every change asks first, but for pausing jobs and resuming."


class Help(View):
    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        lines = [ink(f"{key:14}", ACCENT) + ink(does) for key, does in _KEYS.items()]
        return [text_pane("Keys", [*lines, [], ink(_PROMISE, "dim")])]
