"""What keeps jobs from starting: the pane, and the marks that other panes carry."""

import actors
from actors.dashboard.grid import Column, Pane, Row
from actors.dashboard.ink import Line, ink
from actors.ops.figures import age
from actors.ops.holds import Sharers, by_scope, by_urgency, meaning
from actors.ops.limits import LimitRef
from actors.ops.targets import LimitTarget, Scope

_STYLES = {"stuck": "red", "paused": "magenta", "strained": "yellow", "routine": "blue"}
_BRIEFLY = {
    "paused": "until resumed",
    "no worker knows this task and serves this queue": "none serves this task here",
}


def badge(hold: actors.Hold) -> Line:
    label, urgency, _ = meaning(hold)
    return ink(f"■ {label}", _STYLES[urgency])


def badges(snapshot: actors.Snapshot, sharers: Sharers) -> dict[Scope, Line]:
    return {scope: badge(hold) for scope, hold in by_scope(snapshot.holds, sharers).items()}


def held(snapshot: actors.Snapshot, sharers: Sharers) -> Pane:
    rows = []
    for hold in by_urgency(snapshot.holds):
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
