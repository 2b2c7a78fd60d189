"""Panes: tables with a cursor, drawn at an exact size.

Lines are built from rich's segments, not its Table, whose measuring of every cell is too dear
to repeat each second beside a worker.
"""

import textwrap
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from rich.cells import chop_cells
from rich.segment import Segment
from rich.style import Style

import actors
from actors.dashboard.ink import ACCENT, FAINT, Line, fit, ink, join, length

_SELECTED = Style.parse("bold not dim bright_white on grey27")


@dataclass(frozen=True)
class Column:
    """`width` is the least. Spare room goes to those that `grow`; `optional` ones need room."""

    title: str
    width: int
    right: bool = False
    grow: int = 0
    optional: bool = False


@dataclass(frozen=True)
class Row:
    """`target` is what keys act on, and how the cursor finds the row again after a refresh."""

    cells: Sequence[Line] | Callable[[], Sequence[Line]]
    """A long table gives a function, which is called only for the rows that are on screen."""
    target: Hashable = None


@dataclass(frozen=True)
class Pane:
    """A pane with no columns is text, which scrolls and has no cursor. `side` is 0 for left."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    empty: str = ""
    note: str = ""
    side: int = 0
    weight: int = 1
    follows_end: bool = False
    """Whether its text stays scrolled to the end, until the user scrolls up."""


@dataclass
class Cursor:
    index: int = 0
    top: int = 0
    target: Hashable = None
    is_at_end: bool = True

    def find(self, pane: Pane) -> None:
        """Stay on the same thing if it is still listed, and else in the same place."""
        places = (n for n, row in enumerate(pane.rows) if row.target == self.target)
        self.go(pane, self.index if self.target is None else next(places, self.index))

    def go(self, pane: Pane, index: int) -> None:
        self.index = max(0, min(index, len(pane.rows) - 1))
        self.target = pane.rows[self.index].target if pane.rows else None

    def step(self, pane: Pane, rows: int) -> None:
        self.is_at_end = False
        self.go(pane, self.index + rows)

    def window(self, pane: Pane, height: int) -> range:
        last_top = max(0, len(pane.rows) - height)
        if pane.columns:
            self.top = max(0, self.index - height + 1, min(self.top, self.index, last_top))
        else:
            is_following = pane.follows_end and self.is_at_end
            self.top = self.index = last_top if is_following else min(self.index, last_top)
            self.is_at_end = self.top == last_top
        return range(self.top, min(self.top + height, len(pane.rows)))


def wrapped(text: str, width: int, style: str = "none") -> list[Line]:
    """Users' text, on as many lines as it takes."""
    lines = (actors.printable(line.expandtabs(4)) for line in text.rstrip().split("\n"))
    return [ink(part, style) for line in lines for part in _wrap(line, max(width, 2))]


def _wrap(line: str, width: int) -> list[str]:
    """Between words. textwrap counts characters, so a line of wide ones is cut by its cells."""
    by_words = line.isascii() and len(line) > width
    return (
        textwrap.wrap(line, width, break_on_hyphens=False) if by_words else chop_cells(line, width)
    ) or [""]


def box(
    title: Line, body: Sequence[Line], width: int, note: str = "", style: str = FAINT
) -> list[Line]:
    def edge(left: str, middle: Line, right: str, *, at_end: bool) -> Line:
        rule = ink("─" * (width - 4 - length(middle)), style)
        return fit(
            ink(left, style) + (rule + middle if at_end else middle + rule) + ink(right, style),
            width,
        )

    side = ink("│", style)
    return [
        edge("╭─", ink(" ") + title + ink(" "), "─╮", at_end=False),
        *(fit(side + fit(line, width - 2) + side, width) for line in body),
        edge("╰─", ink(f" {note} " if note else "", "dim"), "─╯", at_end=True),
    ]


def overhead(pane: Pane, boxed: bool) -> int:
    """The lines that are not rows."""
    return 2 + bool(pane.columns and pane.rows) if boxed else 1


def draw(
    pane: Pane, cursor: Cursor, number: str, size: tuple[int, int], *, focused: bool, boxed: bool
) -> list[Line]:
    width, height = size
    room = max(0, height - overhead(pane, boxed))
    layout = _layout(pane, width - (4 if boxed else 2))
    shown = cursor.window(pane, room)
    body = []
    for index in shown:
        cells = pane.rows[index].cells
        cells = cells() if callable(cells) else cells
        line = (_cells(cells, pane, layout) if pane.columns else cells[0]) + ink(" ")
        if focused and pane.columns and index == cursor.index:
            body.append(ink("▌", ACCENT) + list(Segment.apply_style(line, post_style=_SELECTED)))
        else:
            body.append(ink(" ") + line)
    body = (body or [ink(f" {pane.empty}", "dim")])[:room]
    body += [[]] * (room - len(body))

    place = f"{shown.start + 1}-{shown.stop} of {len(pane.rows)}" if len(pane.rows) > room else ""
    title = ink(number, "dim") + ink(pane.title, f"bold {ACCENT}" if focused else "bold")
    titles = [ink(column.title, "dim") for column in pane.columns]
    rule = ACCENT if focused else FAINT
    if boxed:
        header = [ink(" ") + _cells(titles, pane, layout)] if titles and pane.rows else []
        return box(title, header + body, width, " · ".join(filter(None, [pane.note, place])), rule)
    heading = _heading(pane, title + ink(f" {place}".rstrip(), "dim"), layout, width, rule)
    return [heading, *(fit(line, width) for line in body)]


def _heading(pane: Pane, title: Line, layout: dict[int, int], width: int, rule: str) -> Line:
    """The title and the column names on one rule, for small screens."""
    line = ink(" ") + title + ink(" ")
    start = 1
    for index, size in layout.items() if pane.rows else ():
        column = pane.columns[index]
        gap = start + (size - len(column.title) if column.right else 0) - length(line)
        if column.title and gap >= 0:
            line += ink(f"{'─' * (gap - 1)} " if gap > 3 else " " * gap, rule)
            line += ink(f"{column.title} ", "dim")
        start += size + 1
    rest, note = width - length(line) - 1, pane.note.partition(" · ")[0]
    ending = ink(f" {note}", "dim") if 0 < len(note) < rest - 3 else []
    return fit(line + ink("─" * (rest - length(ending)) if rest > 2 else "", rule) + ending, width)


def _cells(cells: Sequence[Line], pane: Pane, layout: dict[int, int]) -> Line:
    return join(fit(cells[n], size, right=pane.columns[n].right) for n, size in layout.items())


def _layout(pane: Pane, width: int) -> dict[int, int]:
    """The width of each column that is shown, by its index."""
    columns = dict(enumerate(pane.columns))

    def spare() -> int:
        return width + 1 - sum(column.width + 1 for column in columns.values())

    for index in sorted(columns, key=lambda n: (columns[n].optional, n), reverse=True):
        if spare() < 0 and len(columns) > 1:
            del columns[index]
    room, shares = spare(), sum(column.grow for column in columns.values())
    sizes = {}
    for index, column in columns.items():
        extra = room * column.grow // (shares or 1)
        sizes[index] = column.width + extra
        room, shares = room - extra, shares - column.grow
    return sizes
