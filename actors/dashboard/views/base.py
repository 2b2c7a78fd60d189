"""What every view has, and the pieces that several of them draw."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from datetime import datetime

import actors
from actors.dashboard.feed import Feed
from actors.dashboard.grid import Cursor, Pane, Row, wrapped
from actors.dashboard.ink import Line, ink
from actors.ops.figures import relative

_LABEL_WIDTH = 11


class View:
    hints = "esc back"
    """Its own keys. Those for the selected row come before them."""
    subject: Hashable = None
    """What keys act on when no row is selected."""

    def __init__(self) -> None:
        self.focus = 0
        self.zoomed = False
        self.cursors: defaultdict[str, Cursor] = defaultdict(Cursor)
        self.target: Hashable = None
        """What keys act on, as of the latest frame."""

    async def read(self, feed: Feed) -> None:
        """Fetch whatever the snapshot does not hold."""

    def press(self, key: str) -> bool:
        """Handle a key of this view's own, and say whether it was one."""
        return False

    def panes(self, feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Pane]:
        """`width` is that of the left side. There is at least one pane."""
        raise NotImplementedError


def text_pane(title: str, lines: Iterable[Line], weight: int = 1) -> Pane:
    return Pane(title, (), [Row([line]) for line in lines], weight=weight)


def field(name: str, value: Line, width: int = _LABEL_WIDTH) -> Line:
    return ink(f"{name:{width}}", "dim") + value


def long_field(name: str, text: str, width: int, style: str = "none") -> list[Line]:
    lines = wrapped(text, width - _LABEL_WIDTH - 4, style)
    return [field("" if place else name, line) for place, line in enumerate(lines)]


def when(then: datetime, now: datetime) -> Line:
    return ink(f"{then.astimezone():%Y-%m-%d %H:%M:%S}") + ink(f"  {relative(then, now)}", "dim")


def error_line(error: str) -> Line:
    kind, colon, message = error.partition(":")
    return ink(kind, "red") + ink(colon + message)
