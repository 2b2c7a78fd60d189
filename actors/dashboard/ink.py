"""Small pieces of styled text. Everything on screen passes through `ink`, which escapes it."""

import math
from collections.abc import Iterable, Sequence

from rich.segment import Segment
from rich.style import Style

import actors
from actors import State
from actors.ops.figures import number

Line = list[Segment]

# The terminal's own palette, so that light and dark themes both work.
ACCENT = "cyan"
FAINT = "bright_black"
STATE_STYLES = {
    State.SCHEDULED: "blue",
    State.BLOCKED: "magenta",
    State.PENDING: "yellow",
    State.RUNNING: "cyan",
    State.WAITING: "bright_magenta",
    State.COMPLETED: "green",
    State.DEAD: "red",
    State.CANCELLED: "dim",
}
_LEVELS = " ▁▂▃▄▅▆▇█"
_WIDEST = 1000


def ink(text: str, style: str = "none") -> Line:
    return [Segment(actors.printable(text[:_WIDEST]), Style.parse(style))]


def length(line: Line) -> int:
    return Segment.get_line_length(line)


def fit(line: Line, width: int, *, right: bool = False) -> Line:
    """`line` at exactly `width` cells, padded or cut with an ellipsis."""
    spare = width - length(line)
    if spare >= 0:
        return [Segment(" " * spare), *line] if right else [*line, Segment(" " * spare)]
    return Segment.adjust_line_length(line, width - 1) + ink("…", "dim") if width > 0 else []


def spread(left: Line, right: Line, width: int) -> Line:
    """`left` and `right` at the two ends. `left` gives way."""
    return fit(fit(left, width - length(right)) + right, width)


def join(parts: Iterable[Line], gap: str = " ") -> Line:
    return [piece for part in parts for piece in (Segment(gap), *part)][1:]


def count(value: int, style: str) -> Line:
    return ink(number(value), style) if value else ink("·", FAINT)


def bar(done: float, total: float, width: int, style: str) -> Line:
    share = done / total if total > 0 else 0.0
    filled = round(width * min(share, 1.0)) if share > 0 else 0
    return ink("━" * filled, style) + ink("─" * (width - filled), FAINT)


def progress_bar(done: float, total: float | None, style: str = ACCENT) -> Line:
    if not total:
        return ink(f"{number(done)} done", style)
    return bar(done, total, 12, style) + ink(f" {min(max(done / total, 0), 1):4.0%}")


def sparkline(values: Sequence[float], width: int, height: int, style: str) -> list[Line]:
    """The latest `width` values, scaled to the highest of them, with the newest on the right."""
    shown = list(values)[-width:]
    peak = max(shown, default=0) or 1
    eighths = [math.ceil(value / peak * 8 * height) for value in shown]
    eighths = [0] * (width - len(shown)) + eighths
    lines = [
        ink("".join(_LEVELS[min(max(level - 8 * row, 0), 8)] for level in eighths), style)
        for row in range(height - 1, 0, -1)
    ]
    base = [ink(_LEVELS[min(level, 8)], style) if level else ink("▁", FAINT) for level in eighths]
    return [*lines, list(Segment.simplify(piece for each in base for piece in each))]
