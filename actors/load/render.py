"""A report, for the terminal. Names reach rich only as `Text`, so they are never markup."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.table import Table
from rich.text import Text

import actors
from actors.load.report import Recovery, Report, Verdict
from actors.load.scenario import Network

_HEIGHT = 6
_MARGIN = 9
_MOST_FAULTS = 12


def render_report(report: Report) -> RenderableType:
    """Something for a rich `Console` to print."""
    return _Page(report)


class _Page:
    def __init__(self, report: Report) -> None:
        self._report = report

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text | Table]:
        report, total = self._report, self._report.total
        bars = " ....::::" if options.ascii_only else " ▁▂▃▄▅▆▇█"
        yield _line(f"{report.scenario} (seed {report.seed}) on {report.store}", "bold")
        if report.network:
            yield _line(f"Network: {', '.join(_conditions(report.network))}")
        yield _line(
            f"{total.jobs:,} jobs in {report.elapsed:.1f} s, "
            f"{total.throughput:,.0f} completed per second"
        )
        yield from _plot("Jobs ended per second", report.timeline.throughput, bars, "green")
        yield from _axis(report)
        yield from _plot("Backlog", report.timeline.backlog, bars, "yellow")
        yield from _axis(report)
        yield from _tables(report)
        yield from _verdicts("Invariants", report.invariants)
        yield _line(
            f"Slack {report.slack:g} s. Exempt after a fault or a stall: "
            f"{report.exempt_attempts:,} of {total.attempts:,} attempts.",
            "dim",
        )
        if report.expectations:
            yield from _verdicts("Expectations", report.expectations)
        yield Text()
        if report.kept:
            yield _line(f"The record and the workers' logs are in {report.kept}")
        yield _line("PASSED", "bold green") if report.passed else _line("FAILED", "bold red")


def _line(text: str, style: str = "") -> Text:
    return Text(actors.printable(text), style)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.3g} ms" if 1e-4 < seconds < 0.9995 else f"{seconds:.2f} s"


def _conditions(network: Network) -> Iterator[str]:
    if network.round_trip:
        yield f"{network.round_trip * 1000:g} ms added to each round trip"
    if network.bandwidth:
        yield f"{network.bandwidth * 8 / 1e6:,g} Mbit/s each way"


def _plot(title: str, values: Sequence[float], bars: str, colour: str) -> Iterator[Text]:
    yield Text(f"\n{title}", "bold")
    top = max(*values, 1)
    for row in reversed(range(_HEIGHT)):
        eighths = (round((value / top * _HEIGHT - row) * 8) for value in values)
        label = {_HEIGHT - 1: f"{top:,.0f}", 0: "0"}.get(row, "")
        line = "".join(bars[min(8, max(0, each))] for each in eighths)
        yield Text.assemble(f"{label:>{_MARGIN}} |", (line, colour), no_wrap=True)


def _axis(report: Report) -> Iterator[Text]:
    """Time, with each fault's initial where it struck."""
    width = len(report.timeline.backlog)
    marks = ["-"] * width
    for fault in report.faults:
        marks[min(width - 1, int(fault.at / report.timeline.step))] = fault.kind[0].upper()
    yield Text(f"{'':>{_MARGIN}} +{''.join(marks)} {report.elapsed:.1f} s", "dim", no_wrap=True)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[Text | Table]:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for n, heading in enumerate(headings):
        table.add_column(heading, justify="right" if n else "left", overflow="fold")
    for row in rows:
        table.add_row(*(_line(f"{x:,}" if isinstance(x, int) else str(x)) for x in row))
    yield Text()
    yield table


def _tables(report: Report) -> Iterator[Text | Table]:
    groups = [*report.tasks.items(), *([("(all)", report.total)] if len(report.tasks) > 1 else [])]
    yield from _table(
        ["Task", "jobs", "attempts", "completed", "dead", "cancelled"],
        ([name, f.jobs, f.attempts, f.completed, f.dead, f.cancelled] for name, f in groups),
    )
    if report.dead_by_error:
        yield _line("Dead of: " + ", ".join(f"{k} {n:,}" for k, n in report.dead_by_error.items()))
    if report.payments:
        yield _line(f"{report.payments:,} payments were committed along with their jobs.")
    if report.in_doubt:
        yield _line(f"{report.in_doubt:,} enqueues were in doubt, and so not acknowledged.")
    ranks = ["p50", "p95", "p99", "max"]
    for title, field in (("Wait", "wait"), ("End to end", "end_to_end")):
        yield from _table(
            [title, *ranks],
            ([name, *(_duration(getattr(f, field).get(p)) for p in ranks)] for name, f in groups),
        )
    yield from _table(
        ["Worker", "peak memory"], ([n, f"{mb:.0f} MB"] for n, mb in report.peak_memory_mb.items())
    )
    if report.faults:
        yield from _faults(report.faults)


def _faults(faults: list[Recovery]) -> Iterator[Text | Table]:
    if len(faults) <= _MOST_FAULTS:
        yield from _table(
            ["Fault", "worker", "at", "jobs run again", "recovery"],
            (
                [f.kind, f.worker or "all", f"{f.at:.1f} s", f.jobs, _duration(f.seconds)]
                for f in faults
            ),
        )
        return
    rows = []
    for kind in sorted({fault.kind for fault in faults}):
        times = [fault.seconds for fault in faults if fault.kind == kind]
        jobs = sum(fault.jobs for fault in faults if fault.kind == kind)
        rows.append(
            [kind, len(times), jobs, *map(_duration, (statistics.median(times), max(times)))]
        )
    yield from _table(["Fault", "times", "jobs run again", "median recovery", "worst"], rows)


def _verdicts(title: str, verdicts: list[Verdict]) -> Iterator[Text]:
    yield Text(f"\n{title}", "bold")
    for verdict in verdicts:
        mark = ("ok    ", "green") if verdict.passed else ("FAIL  ", "bold red")
        brief = len(verdict.details) == 1 and len(verdict.details[0]) < 25
        yield Text.assemble(
            mark, _line(verdict.claim + (f" ({verdict.details[0]})" if brief else ""))
        )
        for detail in () if brief else verdict.details:
            yield _line(f"        {detail}")
