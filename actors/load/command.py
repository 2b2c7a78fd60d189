"""A run's progress, for any command that runs a scenario."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click
from rich.console import Console
from rich.live import Live
from rich.text import Text

import actors
from actors.load.run import Status


@contextmanager
def show_progress() -> Iterator[Callable[[Status], None]]:
    """One live line on a terminal. In a log, a line for each stage and each ten seconds."""
    console = Console(stderr=True)
    logged = None

    def show(status: Status) -> None:
        nonlocal logged
        if status.reach:
            hint = f"To watch or steer this run, give other commands {status.reach}"
            console.print(Text(actors.printable(hint)), soft_wrap=True)
        line = status.stage
        if status.stage in ("producing", "draining"):
            line += (
                f" {status.elapsed:.0f} s: {status.enqueued:,} enqueued, "
                f"{status.finished:,} ended, backlog {status.backlog:,}, faults {status.faults}"
            )
        if console.is_terminal:
            live.update(Text(line), refresh=True)
        elif logged != (period := (status.stage, status.elapsed // 10)):
            logged = period
            click.echo(line, err=True)

    with Live(console=console, auto_refresh=False, transient=True) as live:
        yield show
