"""`actors load`."""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path

import click
import trio
from rich.console import Console
from rich.live import Live
from rich.text import Text

import actors
from actors.load import (
    LoadError,
    Report,
    Scenario,
    Status,
    read_scenario,
    render_report,
    run_scenario,
)


class _CannotRun(click.ClickException):
    exit_code = 2  # 1 says that the run took place and failed.


@click.command()
@click.argument("path", metavar="SCENARIO.toml")
@click.option(
    "--db",
    envvar="ACTORS_DB",
    show_envvar=True,
    metavar="URL",
    help="A PostgreSQL URL to make a scratch schema in, or a SQLite path to make a scratch file "
    "beside. Jobs already there are not touched. By default, SQLite in a temporary directory.",
)
@click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, writable=True, allow_dash=True, path_type=Path),
    help="Also write the report here as JSON. With -, print only the JSON.",
)
@click.option("--seed", type=click.IntRange(min=0), help="Use this seed, not the scenario's.")
@click.option(
    "--scale",
    type=click.FloatRange(0.001, 1000),
    default=1.0,
    help="Run this many times as long, as in 0.1.",
)
@click.option("--keep", is_flag=True, help="Keep the scratch store, the record and the logs.")
@click.option("--check", is_flag=True, help="Only check the scenario file.")
def load(
    path: str,
    db: str | None,
    json_path: Path | None,
    seed: int | None,
    scale: float,
    keep: bool,
    check: bool,
) -> None:
    """Run a load test, and check that nothing was lost.

    Exits with 1 if an invariant or an expectation fails, and with 2 or 3 if it cannot be run.
    """
    try:
        with redirect_stdout(sys.stderr):  # Users' modules may print as they are imported.
            scenario = read_scenario(path).scaled(scale)
        if seed is not None:
            scenario = replace(scenario, seed=seed)
        if json_path and str(json_path) != "-" and not os.access(json_path.parent, os.W_OK):
            raise _CannotRun(f"--json: cannot write in the directory {json_path.parent}")
        if check:
            click.echo(actors.printable(f"{path} is valid"))
            return
        with redirect_stdout(sys.stderr), show_progress() as on_progress:
            outcome = trio.run(_run, scenario, db, keep, on_progress)
        if isinstance(outcome, int):
            click.echo("Interrupted. Every worker has been stopped.", err=True)
            raise SystemExit(128 + outcome)
        if str(json_path) != "-":
            Console().print(render_report(outcome))
        if json_path:
            with click.open_file(json_path, "w") as file:
                click.echo(json.dumps(outcome.as_json(), indent=2), file)
    except (LoadError, OSError) as error:  # The `actors` group reports the package's other errors.
        raise _CannotRun(actors.printable(str(error))) from None
    if not outcome.passed:
        raise SystemExit(1)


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


async def _run(
    scenario: Scenario, db: str | None, keep: bool, on_progress: Callable[[Status], None]
) -> Report | int:
    """The report, or the number of the signal that ended the run."""
    outcome: Report | int = 0

    async def until_signal() -> None:
        nonlocal outcome
        outcome = await anext(signals)
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with actors.unwrapped_nursery() as nursery:
            nursery.start_soon(until_signal)
            outcome = await run_scenario(scenario, db, on_progress=on_progress, keep=keep)
            nursery.cancel_scope.cancel()
    return outcome
