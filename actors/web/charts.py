"""Charts of the history, as SVG paths. A period is one unit wide, and a chart is 100 high."""

import math
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from werkzeug.exceptions import BadRequest

import actors
from actors.ops.figures import number, span
from actors.ops.history import read_with_total

_HEIGHT = 100
_SHORTEST = 1e-4  # In seconds. Less is drawn as this.


class Range(NamedTuple):
    length: timedelta
    step: timedelta
    step_name: str


RANGES = {
    "1h": Range(timedelta(hours=1), timedelta(minutes=1), "minute"),
    "6h": Range(timedelta(hours=6), timedelta(minutes=5), "5 minutes"),
    "24h": Range(timedelta(days=1), timedelta(minutes=20), "20 minutes"),
    "7d": Range(timedelta(days=7), timedelta(hours=2), "2 hours"),
    "30d": Range(timedelta(days=30), timedelta(hours=12), "12 hours"),
    "90d": Range(timedelta(days=90), timedelta(days=1), "day"),
}


class Series(NamedTuple):
    name: str
    figure: str
    """Over the whole range."""
    path: str


class Chart(NamedTuple):
    title: str
    scale: str
    """It is empty if there is nothing to draw."""
    series: list[Series]
    readings: str
    """For each period, the figure of each series. The script shows them under the pointer."""


class Charts(NamedTuple):
    range: str
    starts: list[datetime]
    step: int
    charts: list[Chart]
    ranges: Sequence[str] = tuple(RANGES)


async def read(client: actors.Client, name: str | None, **lane: str) -> Charts:
    if (name := name or "1h") not in RANGES:
        raise BadRequest(f"The range must be one of {', '.join(RANGES)}.")
    length, step, step_name = RANGES[name]
    periods, total = await read_with_total(client, length, step, **lane)
    succeeded = [each.succeeded for each in periods]
    failed, dead = [each.failed for each in periods], [each.dead for each in periods]
    charts = [
        _counts("Throughput", f"per {step_name}", {"succeeded": succeeded}),
        _counts("Failures", f"per {step_name}", {"failed": failed, "dead": dead}),
        _times("Wait time", [each.wait_time for each in periods], total.wait_time),
        _times("Run time", [each.run_time for each in periods], total.run_time),
    ]
    return Charts(name, [each.start for each in periods], int(step.total_seconds()), charts)


def _counts(title: str, unit: str, counts: dict[str, list[int]]) -> Chart:
    top = _round_up(max(map(max, counts.values())))
    series = [Series(name, f"{sum(x):,}", bars(x, top)) for name, x in counts.items()]
    readings = _readings(list(counts.values()), "{:,}".format)
    return Chart(title, f"{number(top)} {unit}" if top else "", series, readings)


def _times(
    title: str, times: Sequence[actors.Percentiles | None], overall: actors.Percentiles | None
) -> Chart:
    """On a log scale, since p99 may be a thousand times p50."""
    columns = {name: [getattr(each, name, None) for each in times] for name in ("p50", "p99")}
    heights = {
        name: [None if each is None else math.log10(max(each, _SHORTEST)) for each in column]
        for name, column in columns.items()
    }
    known = [each for column in heights.values() for each in column if each is not None]
    low = math.floor(min(known, default=0))
    high = math.floor(max(known, default=0)) + 1
    series = [
        Series(name, span(getattr(overall, name, 0)), _line(column, low, high))
        for name, column in heights.items()
    ]
    scale = f"{span(10**low)} to {span(10**high)}, on a log scale" if known else ""
    return Chart(title, scale, series, _readings(list(columns.values()), span))


def _round_up(value: float) -> float:
    if value <= 0:
        return 0
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value)


def _readings(columns: Sequence[Sequence[float | None]], shown: Callable[[float], str]) -> str:
    periods = zip(*columns, strict=True)
    return " ".join("|".join("-" if x is None else shown(x) for x in each) for each in periods)


def bars(values: Sequence[float], top: float) -> str:
    """Strokes, which the style makes wide. Even the least shows."""
    heights = ((n, max(2, round(value / top * _HEIGHT))) for n, value in enumerate(values) if value)
    return "".join(f"M{n}.5 {_HEIGHT}v-{height}" for n, height in heights)


def _line(values: Sequence[float | None], low: float, high: float) -> str:
    """With gaps where there is no value, and a dot for one that stands alone."""
    parts = []
    for n, value in enumerate(values):
        if value is not None:
            point = f"{n}.5 {_HEIGHT * (high - value) / (high - low):.1f}"
            parts.append(f"L{point}" if n and values[n - 1] is not None else f"M{point}h0")
    return "".join(parts)
