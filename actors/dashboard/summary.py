"""The top of the screen: where we are connected, the totals, rates and times."""

from collections.abc import Sequence

import trio

import actors
from actors import State
from actors.dashboard.feed import Feed
from actors.dashboard.grid import box
from actors.dashboard.ink import ACCENT, STATE_STYLES, Line, fit, ink, join, sparkline, spread
from actors.ops.figures import age, number, span
from actors.spelling import plural

_STALE_AFTER = 4.0


def title(feed: Feed, width: int) -> Line:
    silence = trio.current_time() - feed.read_at
    if feed.problem or silence > _STALE_AFTER:
        cause = feed.problem or feed.client.location
        alarm = f" No answer from the database for {silence:.0f}s; retrying. {cause}"
        return fit(ink(f"{alarm:{width}}", "bold reverse red"), width)
    status = ink("connecting ", "dim")
    if feed.snapshot:
        alive = sum(worker.alive for worker in feed.snapshot.workers)
        status = ink("  ● ", "green" if alive else "red") + ink(plural(alive, "worker"))
        if draining := sum(worker.alive and worker.draining for worker in feed.snapshot.workers):
            status += ink(f", {draining} draining", "yellow")
        if old := feed.snapshot.old_transaction:
            status += ink(f"  session {old.pid} holds back vacuum", "yellow")
        status += ink(f"  {feed.snapshot.at.astimezone():%H:%M:%S} ", "dim")
    name = ink(" actors ", f"bold reverse {ACCENT}") + ink(f" {feed.client.location}", "dim")
    return spread(name, status, width)


def compact(feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Line]:
    lines = _totals(snapshot, width)
    wait, run, oldest = _times(snapshot)
    totals = [sum(x.succeeded for x in snapshot.workers), sum(x.failed for x in snapshot.workers)]
    for (name, values, style), times, total in zip(
        _series(feed), (wait + ink("  oldest ", "dim") + oldest, run), totals, strict=True
    ):
        room = max(4, width - 60)
        if any(values) or not total:
            chart = sparkline(values, room, 1, style)[0] + fit(_rate(values, style), 8, right=True)
        else:  # They ended before the time that the chart covers.
            chart = fit(ink(plural(total, "attempt"), style), room + 8)
        lines.append(fit(ink(f" {name:7}", "dim") + chart + ink("  ") + times, width))
    return lines


def roomy(feed: Feed, snapshot: actors.Snapshot, width: int) -> list[Line]:
    height, last = 4, 32
    first = (width - last) // 2
    boxes = []
    for (name, values, style), size in zip(
        _series(feed), (first, width - last - first), strict=True
    ):
        chart = [ink(" ") + line for line in sparkline(values, size - 4, height, style)]
        heading = ink("Throughput " if name == "done" else "Failures ", "bold")
        peak = f"peak {number(max(list(values)[4 - size :], default=0))}/s"
        boxes.append(box(heading + _rate(values, style), chart, size, peak))
    wait, run, oldest = _times(snapshot)
    times = [ink(" ") + line for line in (wait, run, [], ink("oldest pending ", "dim") + oldest)]
    boxes.append(box(ink("Latency", "bold"), times, last))
    charts = [join(parts, "") for parts in zip(*boxes, strict=True)]
    return box(ink("Jobs", "bold"), _totals(snapshot, width - 2), width) + charts


def _totals(snapshot: actors.Snapshot, width: int) -> list[Line]:
    size = width // len(State)
    names, totals = [], []
    for state in State:
        total = snapshot.counts[state]
        text = f"{total:,}" if len(f"{total:,}") < size else number(total)
        names += fit(ink(state.center(size), "dim"), size)
        style = f"bold {STATE_STYLES[state]}" if total else "dim"
        totals += fit(ink(text.center(size), style), size)
    return [fit(names, width), fit(totals, width)]


def _series(feed: Feed) -> list[tuple[str, Sequence[float], str]]:
    return [("done", feed.succeeded, "green"), ("failed", feed.failed, "red")]


def _rate(values: Sequence[float], style: str) -> Line:
    return ink(f"{number(values[-1]) if values else '-'}/s", f"bold {style}")


def _times(snapshot: actors.Snapshot) -> tuple[Line, Line, Line]:
    def percentiles(name: str, times: actors.Percentiles | None) -> Line:
        p50, p99 = (span(times.p50), span(times.p99)) if times else ("-", "-")
        return (
            ink(f"{name:5}p50 ", "dim") + ink(f"{p50:>5}") + ink("  p99 ", "dim") + ink(f"{p99:>5}")
        )

    oldest = ink(age(snapshot.oldest_pending, snapshot.at) or "-", "yellow")
    return percentiles("wait", snapshot.wait_time), percentiles("run", snapshot.run_time), oldest
