"""What keeps jobs from starting: the pane, and the marks that other panes carry."""

from collections.abc import Mapping

import actors
from actors import HoldReason
from actors.dashboard.grid import Column, Pane, Row
from actors.dashboard.ink import Line, age, ink
from actors.dashboard.targets import LimitTarget, Scope
from actors.support.limit_report import LimitRef

# Most in need of a person first.
_REASONS = {
    HoldReason.NO_WORKER: ("no worker", "red"),
    HoldReason.TOO_COSTLY: ("too costly", "red"),
    HoldReason.BREAKER: ("breaker", "red"),
    HoldReason.PAUSE: ("paused", "magenta"),
    HoldReason.PRESSURE: ("pressure", "yellow"),
    HoldReason.RETRY_AFTER: ("RetryAfter", "yellow"),
    HoldReason.SLOTS: ("slots", "yellow"),
    HoldReason.RATE: ("rate", "blue"),
    HoldReason.CAP: ("cap", "blue"),
    HoldReason.TURN: ("turn", "blue"),
    HoldReason.ORDER: ("order", "blue"),
    HoldReason.BATCH: ("batch", "blue"),
}
_URGENCY = {reason: place for place, reason in enumerate(_REASONS)}
_BRIEFLY = {
    "paused": "until resumed",
    "no worker knows this task and serves this queue": "none serves this task here",
}

Sharers = Mapping[str, tuple[str, ...]]
"""The tasks that list each named limit."""


def _is_stuck(hold: actors.Hold) -> bool:
    """Waiting in order is routine, but behind a dead job it lasts until a person acts."""
    return hold.reason is HoldReason.ORDER and hold.detail.endswith(actors.State.DEAD)


def _by_urgency(snapshot: actors.Snapshot) -> list[actors.Hold]:
    def place(hold: actors.Hold) -> tuple[int, str]:
        return 0 if _is_stuck(hold) else _URGENCY[hold.reason], str(LimitRef.of(hold))

    return sorted(snapshot.holds, key=place)


def badge(hold: actors.Hold) -> Line:
    label, style = _REASONS[hold.reason]
    return ink(f"■ {label}", "red" if _is_stuck(hold) else style)


def badges(snapshot: actors.Snapshot, sharers: Sharers) -> dict[Scope, Line]:
    """For each queue or task that has held jobs, with the most urgent first."""
    found: dict[Scope, Line] = {}
    for hold in _by_urgency(snapshot):
        for task in sharers.get(hold.limit, ()) if hold.limit else [hold.task]:
            found.setdefault(Scope(hold.queue, task), badge(hold))
    return found


def held(snapshot: actors.Snapshot, sharers: Sharers) -> Pane:
    rows = []
    for hold in _by_urgency(snapshot):
        name = ink(" / ".join(filter(None, LimitRef.of(hold))) or "all queues")
        target: Scope | LimitTarget = Scope.of(hold)
        if hold.limit:
            name = ink("limit ", "dim") + name
            target = LimitTarget(LimitRef.of(hold), hold.reason, sharers.get(hold.limit, ()))
        why = _BRIEFLY.get(hold.detail, hold.detail)
        why = why.removeprefix(f"{hold.reason} ").removeprefix("ordered ")
        until = f"in {age(snapshot.at, hold.until)}" if hold.until else ""
        clock = f"{hold.until.astimezone():%H:%M:%S}" if hold.until else ""
        rows.append(
            Row([name, badge(hold), ink(why, "dim"), ink(until), ink(clock, "dim")], target)
        )
    columns = [
        Column("", 24, grow=1),
        Column("by", 12),
        Column("why", 30, grow=3),
        Column("opens", 8, right=True),
        Column("at", 9, right=True, optional=True),
    ]
    return Pane("Held", columns, rows, "Nothing is held.")
