"""Every rate and cap, with its use."""

from functools import partial

import actors
from actors.dashboard.feed import Feed
from actors.dashboard.grid import Column, Pane, Row
from actors.dashboard.ink import ACCENT, Line, bar, count, ink
from actors.dashboard.views.base import View, field, long_field, text_pane
from actors.dashboard.views.holds import badge
from actors.ops.figures import number, relative
from actors.ops.limits import bounds, fullest_use
from actors.ops.targets import LimitTarget

_ROOMY_FROM = 120


class Limits(View):
    found: list[actors.LimitInfo] | None = None

    async def read(self, feed: Feed) -> None:
        self.found = await feed.client.limits()

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        roomy = width >= _ROOMY_FROM
        rows = [Row(partial(_cells, x, roomy), LimitTarget.of(x)) for x in self.found or ()]
        columns = [
            Column("", 21, grow=2),
            Column("in force", 16, grow=1),
            *([Column("declared", 17, grow=1)] if roomy else []),
            Column("use", 26 if roomy else 19),
            Column("pend", 5, right=True),
            Column(" held", 13),
        ]
        empty = "Loading…" if self.found is None else "No task or queue has a limit."
        table = Pane("Limits", columns, rows, empty, weight=2)
        if not self.found:
            return [table]
        cursor = self.cursors[table.title]
        cursor.find(table)
        return [table, _details(self.found[cursor.index], snapshot, width)]


def _name(info: actors.LimitInfo) -> Line:
    kind = "" if info.limit else "queue " if info.queue else "task "
    name = ink(kind, "dim") + ink(info.limit or info.queue or info.task or "", "bold")
    return name + (ink(" per key", "dim") if info.per_key else ink(f" {info.key or ''}"))


def _brief(values: actors.LimitInfo | actors.LimitValues) -> str:
    return bounds(values).removeprefix("rate ") or "none"


def _use(info: actors.LimitInfo, gauge: int) -> Line:
    if not (use := fullest_use(info)):
        return ink(f"{number(info.in_use)} running", "dim")
    used, most = use
    style = "yellow" if info.hold or used >= 0.9 * most else ACCENT
    return bar(used, most, gauge, style) + ink(f" {number(used)}/{number(most)}")


def _cells(info: actors.LimitInfo, roomy: bool) -> list[Line]:
    return [
        _name(info),
        ink(f"*{_brief(info)}", "bold magenta") if info.override else ink(_brief(info)),
        *([ink(_brief(info.declared), "dim")] if roomy else []),
        _use(info, 14 if roomy else 7),
        [] if info.pending is None else count(info.pending, "yellow"),
        ink(" ") + (badge(info.hold) if info.hold else []),
    ]


def _details(info: actors.LimitInfo, snapshot: actors.Snapshot, width: int) -> Pane:
    use = f"{info.in_use:,} by running jobs{' of all keys' if info.per_key else ''}"
    if info.rate_used is not None:
        use += f"; {info.rate_used:,} started in the latest {info.rate_period:g} s"
    held = "-"
    if hold := info.hold:
        held = hold.detail + (f"; opens {relative(hold.until, snapshot.at)}" if hold.until else "")
    lines = [
        field("on", _name(info)),
        field("declared", ink(bounds(info.declared) or "-")),
        field("override", ink(bounds(info.override), "magenta") if info.override else ink("-")),
        field("in use", ink(use)),
        field("held", ink(held)),
        *(long_field("tasks", ", ".join(info.tasks), width) if info.tasks else ()),
    ]
    return text_pane("Selected", lines)
