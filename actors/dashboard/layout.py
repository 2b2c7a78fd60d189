"""Shares the screen out between the summary and a view's panes."""

from collections.abc import Sequence

from actors.dashboard import grid, keys, summary
from actors.dashboard.feed import Feed
from actors.dashboard.grid import Pane
from actors.dashboard.ink import ACCENT, Line, fit, ink, join, length, spread
from actors.dashboard.views import Overview, View, view_of

_TWO_SIDES_FROM = 170
_BOXES_FROM = 36
_OVERVIEW_BOXES_FROM = 56  # Below this, the borders of its many panes would crowd out the rows.
_CHARTS_FROM = (100, 44)


def panes_of(view: View, feed: Feed, width: int) -> list[Pane]:
    """The view's panes as of now, with its focus and cursors brought up to date."""
    if feed.snapshot is None:
        return [Pane("Connecting", (), (), "Waiting for the database.")]
    panes = view.panes(feed, feed.snapshot, _sides(view, width)[0])
    view.focus = min(view.focus, len(panes) - 1)
    for place, pane in enumerate(panes):
        cursor = view.cursors[pane.title]
        # Only the cursor in use follows its row. The others would drag their panes about.
        if place == view.focus:
            cursor.find(pane)
            view.target = cursor.target or view.subject
        else:
            cursor.go(pane, cursor.index)
    return panes


def frame(view: View, feed: Feed, footer: list[Line], width: int, height: int) -> list[Line]:
    """Exactly `height` lines of `width` cells."""
    lines = [summary.title(feed, width)]
    if feed.snapshot and isinstance(view, Overview) and height >= 16:
        charts = width >= _CHARTS_FROM[0] and height >= _CHARTS_FROM[1]
        lines += (summary.roomy if charts else summary.compact)(feed, feed.snapshot, width)
    room = height - len(lines) - 1
    panes = dict(enumerate(panes_of(view, feed, width)))
    sizes = _sides(view, width)
    if view.zoomed or room < 2 * len(panes):
        panes = {view.focus: panes[view.focus]}
    if len(sizes) == 1 or len({pane.side for pane in panes.values()}) == 1:
        is_crowded = isinstance(view, Overview) and len(panes) > 1
        boxed = height >= (_OVERVIEW_BOXES_FROM if is_crowded else _BOXES_FROM)
        lines += _stack(view, panes, width, room, boxed=boxed)
    else:
        sides = [{n: pane for n, pane in panes.items() if pane.side == side} for side in (0, 1)]
        stacks = [
            _stack(view, side, size, room, boxed=height >= 30)
            for side, size in zip(sides, sizes, strict=True)
        ]
        lines += [left + right for left, right in zip(*stacks, strict=True)]
    # A tall footer covers the panes, which would otherwise jump as a question comes and goes.
    footer = [fit(line, width) for line in footer[-height:]]
    return [*lines[: height - len(footer)], *footer]


def report(view: Overview, feed: Feed, width: int) -> list[Line]:
    """The overview at its full length, with no cursor."""
    assert feed.snapshot
    lines = [summary.title(feed, width), *summary.compact(feed, feed.snapshot, width)]
    for pane in view.panes(feed, feed.snapshot, width):
        size = width, 1 + max(1, len(pane.rows))
        lines += [[], *grid.draw(pane, grid.Cursor(), "", size, focused=False, boxed=False)]
    return lines


def hints(view: View, width: int) -> Line:
    """As many of the row's keys and the view's as fit, and always the way to help and out."""

    def shown(text: str) -> list[Line]:
        pairs = (hint.partition(" ") for hint in text.split("|") if hint)
        return [ink(key, f"bold {ACCENT}") + ink(f" {does}", "dim") for key, _, does in pairs]

    opens = "enter open" if view.target != view.subject and view_of(view.target) else ""
    offered = shown(f"{opens}|{keys.hints(view.target)}|{view.hints}")
    screens = "/ search|L limits|S schedules" if isinstance(view, Overview) and width >= 80 else ""
    always = join(shown(f"{screens}|? help|q quit"), "  ") + ink(" ")
    while offered and length(join(offered, "  ")) + length(always) + 3 > width:
        offered.pop()
    return spread(ink(" ") + join(offered, "  "), always, width)


def question(text: str, width: int) -> list[Line]:
    """In full, however long: the user must see all that a yes will touch."""
    answers = "  y yes   n no "
    parts = grid.wrapped(text, width - len(answers) - 1)
    ends = [*[""] * (len(parts) - 1), answers]
    lines = [
        spread(ink(" ") + part, ink(end), width) for part, end in zip(parts, ends, strict=True)
    ]
    return [ink("".join(piece.text for piece in line), "bold reverse yellow") for line in lines]


def _sides(view: View, width: int) -> tuple[int, ...]:
    if view.zoomed or width < _TWO_SIDES_FROM:
        return (width,)
    left = width * 53 // 100 if isinstance(view, Overview) else width // 2
    return left, width - left


def _stack(view: View, panes: dict[int, Pane], width: int, room: int, *, boxed: bool) -> list[Line]:
    weights = [pane.weight * (1.5 if n == view.focus else 1) for n, pane in panes.items()]
    heights = _heights(list(panes.values()), weights, room, boxed)
    lines = []
    for (n, pane), height in zip(panes.items(), heights, strict=True):
        number = f"{n + 1} " if view.zoomed or len(panes) > 1 or n else ""
        cursor, focused = view.cursors[pane.title], n == view.focus
        lines += grid.draw(pane, cursor, number, (width, height), focused=focused, boxed=boxed)
    return lines


def _heights(panes: Sequence[Pane], weights: Sequence[float], room: int, boxed: bool) -> list[int]:
    """One row each, then by weight among those with rows to show."""
    rows = [1] * len(panes)
    places = range(len(panes))
    extras = [grid.overhead(pane, boxed) for pane in panes]
    for _ in range(room - sum(extras) - len(panes)):
        if hungry := [n for n in places if rows[n] < len(panes[n].rows)]:
            rows[min(hungry, key=lambda n: rows[n] / weights[n])] += 1
        elif boxed:  # Spare room is shared too, so that borders stay put as rows come and go.
            rows[min(places, key=lambda n: rows[n] / panes[n].weight)] += 1
        else:
            rows[min(places, key=lambda n: rows[n] - len(panes[n].rows))] += 1
    return [shown + extra for shown, extra in zip(rows, extras, strict=True)]
