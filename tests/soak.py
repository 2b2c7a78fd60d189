"""The soak test: `python -m tests.soak [sqlite|postgres] [--jobs N] [--remote]`.

A million mixed jobs through hundreds of kills and stops, and through restarts of PostgreSQL.
"""

import itertools
import os
import shutil
import sqlite3
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import trio
from rich.console import Console

from actors.load import Report, parse_scenario, render_report, run_scenario
from actors.load.command import show_progress
from tests.support.postgres import Cluster

JOBS_PER_FAULT = 5000  # 200 faults for a million jobs.
ARRIVALS = 3750  # Per second.
JOBS_PER_ARRIVAL = 1.14  # A little under what the mix makes, with its chains and children.

SCENARIO = """
name = "soak"
seed = {seed}
drain_timeout = 600

[[producers]]
rate = {arrivals}
duration = {duration}
[producers.tasks]
quick = 700
slow = 100
flaky = 70
threaded = 10
delayed = 30
capped = 25
metered = 25
tenant = 20
pipeline = 12
batch = 5
tree = 3

[tasks]
quick = {{ payload_bytes = 100 }}
slow = {{ run_time = {{ distribution = "lognormal", mean = 0.05 }}, priority = 1 }}
flaky = {{ failure_rate = 0.3, retry = {{ attempts = 4, base = 0.05 }} }}
threaded = {{ thread = true, run_time = 0.005, max_in_flight = 4 }}
delayed = {{ delay = 0.5, cancel_rate = 0.05 }}
capped = {{ queue = "narrow", run_time = 0.02 }}
metered = {{ rate_limit = "180/s" }}
pipeline = {{ chain = 3, cancel_rate = 0.02, cancel_within = 0.1 }}
part = {{ run_time = 0.01, failure_rate = 0.05, retry = {{ base = 0.05 }} }}
batch = {{ children = {{ task = "part", count = 10 }}, cancel_rate = 0.1, cancel_within = 0.1 }}
tree = {{ children = {{ task = "batch", count = 4 }}, cancel_rate = 0.2, cancel_within = 0.2 }}

[tasks.tenant]
keys = 10
run_time = 0.02
max_concurrent = 12
max_concurrent_per_key = 2
rate_limit_per_key = "20/s"

[queues.narrow]
max_concurrent = 16

[workers]
count = 3
concurrency = 200
lease = 1
grace = 0.05

[[faults]]
kind = "kill"
every = 1.4
until = {until}

# Longer than the lease, so that the worker loses its jobs.
[[faults]]
kind = "stop"
every = 5
until = {until}
duration = 1.3

[[faults]]
kind = "term"
every = 13

[[faults]]
kind = "outage"
every = {outage_every}
until = {until}
duration = 1.5
"""

REMOTE = """
[network]
round_trip = 0.002
"""


def soak(database: str, jobs: int, seed: int, remote: bool) -> bool:
    duration = jobs / JOBS_PER_ARRIVAL / ARRIVALS
    text = SCENARIO.format(
        seed=seed,
        arrivals=ARRIVALS,
        duration=duration,
        until=duration + 5,  # A slow machine then catches up in peace.
        outage_every=min(40, duration / 1.5),
    )
    if remote:
        text += REMOTE
    began = time.monotonic()
    with show_progress() as on_progress:
        run = partial(run_scenario, parse_scenario(text), on_progress=on_progress, keep=True)
        report, checks = on_sqlite(run) if database == "sqlite" else on_postgres(run)
    Console().print(render_report(replace(report, kept=None)))

    faults = Counter(fault.kind for fault in report.faults)
    struck, least = faults["kill"] + faults["stop"], jobs // JOBS_PER_FAULT
    # A job that is caught in five crashes is dead by design, and takes its parent with it.
    by_design = {"SyntheticFailure", "WorkerLost", "ChildFailed"}
    checks |= {
        f"{report.total.jobs:,} jobs, at least {jobs:,}": report.total.jobs >= jobs,
        f"{struck} kills and stops, at least {least}": struck >= least,
        f"{faults['outage']} outages or restarts": faults["outage"] > 0,
        f"dead only by design: {report.dead_by_error}": set(report.dead_by_error) <= by_design,
        "every invariant holds": report.passed,
    }
    where = f"remote {database}" if remote else database
    click.echo(f"\nSoak on {where}, {time.monotonic() - began:.0f} s, faults {dict(faults)}")
    return conclude(report, checks)


def conclude(report: Report, checks: dict[str, bool]) -> bool:
    for claim, held in checks.items():
        click.echo(f"{'ok  ' if held else 'FAIL'}  {claim}")
    if passed := all(checks.values()):
        shutil.rmtree(report.kept)
    else:
        click.echo(f"The record and the workers' logs are in {report.kept}")
    return passed


def on_sqlite(run) -> tuple[Report, dict[str, bool]]:
    report = trio.run(run)
    with closing(sqlite3.connect(Path(report.kept) / "jobs.db")) as connection:
        found = [row[0] for row in connection.execute("PRAGMA integrity_check")]
    return report, {f"integrity_check: {'; '.join(found)}": found == ["ok"]}


def on_postgres(run) -> tuple[Report, dict[str, bool]]:
    modes = itertools.cycle(["immediate", "fast"])  # A crash, then an orderly stop.

    async def restart(seconds: float) -> None:
        try:
            await trio.to_thread.run_sync(cluster.stop, next(modes))
            await trio.sleep(seconds)
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(cluster.start)

    with Cluster() as cluster:
        return trio.run(partial(run, cluster.create_database(), outage=restart)), {}


@click.command(help=__doc__)
@click.argument("databases", nargs=-1, type=click.Choice(["sqlite", "postgres"]))
@click.option("--jobs", type=click.IntRange(min=20_000), default=1_000_000, show_default=True)
@click.option("--seed", type=click.IntRange(min=0), default=0)
@click.option("--remote", is_flag=True, help="Only PostgreSQL, with 2 ms added to each round trip.")
def main(databases: tuple[str, ...], jobs: int, seed: int, remote: bool) -> None:
    if remote and "sqlite" in databases:
        raise click.UsageError("--remote needs postgres, since SQLite is a local file")
    databases = databases or (("postgres",) if remote else ("sqlite", "postgres"))
    # Hundreds of workers start, and none should have to compile the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    passed = [soak(database, jobs, seed, remote) for database in databases]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
