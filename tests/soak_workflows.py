"""Workflows that pay, through a hundred kills: `python -m tests.soak_workflows [DATABASE]`."""

import os
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
from rich.console import Console

from actors.load import read_scenario, render_report, run_scenario
from actors.load.scenario import Fault, Workers
from tests.soak import conclude, on_postgres, on_sqlite

ORDERS = Path(__file__).parents[1] / "examples" / "load" / "orders.toml"
SECONDS_PER_KILL = 0.7


def soak(database: str, kills: int, seed: int) -> bool:
    orders = read_scenario(ORDERS)
    duration = kills * SECONDS_PER_KILL
    faults = (
        Fault("kill", at=tuple(SECONDS_PER_KILL * (n + 1) for n in range(kills))),
        Fault("stop", every=15, until=duration, duration=1.3),  # Longer than the lease.
        Fault("outage", at=(duration / 2,), duration=1),
    )
    scenario = replace(
        orders.scaled(duration / orders.duration),
        seed=seed,
        faults=faults,
        workers=(Workers(count=4, concurrency=20, lease=1),),
        expect=(),
    )
    began = time.monotonic()
    run = partial(run_scenario, scenario, keep=True)
    report, checks = on_sqlite(run) if database == "sqlite" else on_postgres(run)
    Console().print(render_report(replace(report, kept=None)))

    struck = [fault for fault in report.faults if fault.kind == "kill"]
    cut_off, paid = [fault.jobs for fault in struck if fault.jobs], report.tasks["order"].completed
    # A job that is caught in five crashes is dead by design, and so is the one that called it.
    by_design = {"WorkerLost", "JobFailed"}
    checks |= {
        f"{len(struck)} kills, at least {kills}": len(struck) >= kills,
        f"{len(cut_off)} of them cut off {sum(cut_off):,} runs": len(cut_off) >= kills / 2,
        f"{report.payments:,} payments for {paid:,} completed orders": report.payments == paid > 0,
        f"dead only by design: {report.dead_by_error}": set(report.dead_by_error) <= by_design,
        "every invariant holds": report.passed,
    }
    click.echo(f"\nWorkflows on {database}, {time.monotonic() - began:.0f} s")
    return conclude(report, checks)


@click.command(help=__doc__)
@click.argument("databases", nargs=-1, type=click.Choice(["sqlite", "postgres"]))
@click.option("--kills", type=click.IntRange(min=10), default=100, show_default=True)
@click.option("--seed", type=click.IntRange(min=0), default=0)
def main(databases: tuple[str, ...], kills: int, seed: int) -> None:
    # A hundred workers start, and none should have to compile the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    passed = [soak(database, kills, seed) for database in databases or ("sqlite", "postgres")]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
