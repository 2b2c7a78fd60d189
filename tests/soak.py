"""The soak test: `python -m tests.soak [sqlite|postgres] [--jobs N] [--remote]`.

Release 0.2.0 is killed at work on a database of its own making, which the new code then migrates.
A million jobs of every kind go through 200 kills and a held snapshot, and on PostgreSQL through a
failover and restarts.
"""

import itertools
import math
import os
import shutil
import sqlite3
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import trio
from rich.console import Console

import actors
from actors.cli.load import show_progress
from actors.load import Report, parse_scenario, render_report
from actors.load.record import History
from actors.load.relay import open_relay
from actors.load.run import run_on
from actors.load.scratch import Scratch, hold_lock
from actors.model.errors import UpgradeBlocked
from tests.compat.old_fleet import open_old_fleet
from tests.support.postgres import Cluster, Standby

JOBS_PER_KILL = 5000  # 200 kills for a million jobs.
ARRIVALS = 3500  # Per second.
JOBS_PER_ARRIVAL = 1.11  # A little under what the mix makes, with its chains and children.
NEW_FEATURES_BEGIN = 4  # Seconds after the new workers are serving.
SCHEMA = "soak"

# All that release 0.2.0 sees. The new workers serve these tasks too, under the same limits.
COMMON = """
[tasks.quick]
payload_bytes = 100

[tasks.slow]
run_time = { distribution = "lognormal", mean = 0.05 }
priority = 1

[tasks.flaky]
failure_rate = 0.3
retry = { attempts = 4, base = 0.05 }

[tasks.threaded]
thread = true
run_time = 0.005
max_in_flight = 4

[tasks.delayed]
delay = 0.5
cancel_rate = 0.05

[tasks.capped]
queue = "narrow"
run_time = 0.02

[tasks.metered]
rate_limit = "120/s"

[tasks.tenant]
keys = 10
run_time = 0.02
max_concurrent = 12
max_concurrent_per_key = 2
rate_limit_per_key = "20/s"

[tasks.pipeline]
chain = 3
cancel_rate = 0.02
cancel_within = 0.1

[tasks.part]
run_time = 0.01
failure_rate = 0.05
retry = { base = 0.05 }

[tasks.parent]
children = { task = "part", count = 10 }
cancel_rate = 0.1
cancel_within = 0.1

[tasks.tree]
children = { task = "parent", count = 4 }
cancel_rate = 0.2
cancel_within = 0.2

[queues.narrow]
max_concurrent = 16

[workers]
count = 3
concurrency = 200
lease = 1
grace = 0.05
"""
OLD_MIX = """slow = 40, flaky = 30, threaded = 10, delayed = 15, capped = 15, metered = 15, \
tenant = 10, pipeline = 8, parent = 3, tree = 2"""
OLD_SCENARIO = f"producers = {{ count = 40, tasks = {{ quick = 150, {OLD_MIX} }} }}\n{COMMON}"

SCENARIO = """
name = "soak"
seed = {seed}
drain_timeout = 600

[[producers]]
rate = 500
duration = {begin}
tasks = {{ quick = 150, {old_mix} }}

[[producers]]
rate = {arrivals}
start = {begin}
duration = {duration}
[producers.tasks]
{mix}

{common}
processes = 1

[limits]
tokens = {{ rate = "40000/s" }}
disk = {{ max_concurrent = 1000 }}
account = {{ max_concurrent = 2, per_key = true }}

[tasks.on_asyncio]
runs_in = "asyncio"
run_time = 0.005

[tasks.in_process]
runs_in = "process"

[tasks.order]
workflow = {{ steps = 2, signals = 1, signal_within = 0.5, receive_timeout = 0.3, pays = true }}
run_time = 0.002

[tasks.fan_out]
workflow = {{ steps = 1, sleep = 0.2, calls = {{ task = "part", count = 3 }} }}
cancel_rate = 0.05

# Under "strict", a job that died of its fifth crash would rightly hold its key for good.
[tasks.webhook]
ordered = "skip_dead"
keys = 50
run_time = 0.005
failure_rate = 0.1
retry = {{ attempts = 3, base = 0.05 }}
cancel_rate = 0.02

[tasks.summarise]
limits = ["tokens", "account"]
cost = {{ tokens = [100, 900] }}
keys = 20
run_time = 0.02

[tasks.download]
limits = ["disk", "account"]
cost = {{ disk = [10, 200], account = [1, 2] }}
keys = 20
run_time = 0.02

[tasks.index]
batch = {{ size = 100, max_wait = 0.2 }}
limits = "disk"
cost = {{ disk = [0, 2] }}
run_time = 0.02
failure_rate = 0.005
retry = {{ base = 0.05 }}

[[faults]]
kind = "kill"
at = {kills}

# Longer than the lease, so that the worker loses its jobs.
[[faults]]
kind = "stop"
every = 9
until = {until}
duration = 1.3

[[faults]]
kind = "term"
every = 23
until = {until}

[[faults]]
kind = "outage"
at = {outages}
duration = 1.5

# As a backup does, between two outages.
[[faults]]
kind = "snapshot"
at = {snapshot_at}
duration = {snapshot_seconds}
"""
# Of a thousand arrivals, with the 148 of `OLD_MIX`.
NEW_MIX = """quick = 480, on_asyncio = 30, in_process = 10, order = 3, fan_out = 2, webhook = 15, \
summarise = 12, download = 10, index = 290"""

REMOTE = """
[network]
round_trip = 0.002
"""


def make_scenario(jobs: int, seed: int, remote: bool):
    duration = jobs / JOBS_PER_ARRIVAL / ARRIVALS

    def spread(count: int) -> list[float]:
        return [NEW_FEATURES_BEGIN + duration * (n + 0.5) / count for n in range(count)]

    outages = spread(math.ceil(duration / 50))
    between_outages = duration / len(outages)
    text = SCENARIO.format(
        seed=seed,
        common=COMMON,
        old_mix=OLD_MIX,
        mix=f"{OLD_MIX}, {NEW_MIX}".replace(", ", "\n"),
        arrivals=ARRIVALS,
        begin=NEW_FEATURES_BEGIN,
        duration=duration,
        kills=spread(math.ceil(jobs / JOBS_PER_KILL)),
        outages=outages,
        snapshot_at=outages[0] + 0.3 * between_outages,
        snapshot_seconds=0.6 * between_outages,
        until=NEW_FEATURES_BEGIN + duration,  # A slow machine then catches up in peace.
    )
    return parse_scenario(text + REMOTE * remote)


async def upgrade_and_run(scenario, checks, on_progress, db=None, outage=None) -> Report:
    """Run the scenario on a store that release 0.2.0 has work in, and add to `checks`."""
    directory, history = Path(tempfile.mkdtemp(prefix="actors-soak-")), History()

    with ExitStack() as stack:
        if db is None:
            path = str(directory / "jobs.db")
            scratch = Scratch(directory, path, None, "SQLite", partial(hold_lock, path))
        else:
            url = (
                stack.enter_context(open_relay(db, scenario.network)).url
                if scenario.network
                else db
            )
            scratch = Scratch(directory, url, SCHEMA, "PostgreSQL", outage)
        old = stack.enter_context(open_old_fleet(OLD_SCENARIO, scratch, history))
        await trio.to_thread.run_sync(old.retire)
        await upgrade_once_its_lease_has_ended(scratch)
        report = await run_on(scratch, scenario, history, on_progress, keep=True)

    checks[f"0.2.0 began {len(old.starts()):,} attempts, and was killed at work"] = old.lasted
    return report


async def upgrade_once_its_lease_has_ended(scratch) -> None:
    while True:
        with suppress(UpgradeBlocked):
            async with actors.open_client(scratch.url, schema=scratch.schema):
                return
        await trio.sleep(0.2)


def soak(database: str, jobs: int, seed: int, remote: bool) -> bool:
    scenario, checks, began = make_scenario(jobs, seed, remote), {}, time.monotonic()
    with show_progress() as on_progress:
        run = partial(upgrade_and_run, scenario, checks, on_progress)
        report, of_store = on_sqlite(run) if database == "sqlite" else on_postgres(run)
    Console().print(render_report(replace(report, kept=None)))

    faults = Counter(fault.kind for fault in report.faults)
    kills, least = faults["kill"] - 1, jobs // JOBS_PER_KILL  # Less that of the old worker.
    idle = [x for x in scenario.tasks if x not in report.tasks or not report.tasks[x].completed]
    # A job that is caught in five crashes is dead by design, and takes its parent with it.
    by_design = {"SyntheticFailure", "WorkerLost", "ChildFailed", "JobFailed"}
    checks |= of_store | {
        f"{report.total.jobs:,} jobs, at least {jobs:,}": report.total.jobs >= jobs,
        f"{kills} kills, at least {least}": kills >= least,
        "every task completed some jobs": not idle,
        f"{faults['outage']} outages or restarts": faults["outage"] > 0,
        "a snapshot was held": faults["snapshot"] > 0,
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

    def fail_over() -> None:
        primary.stop("fast")  # The standby has every commit by then, so no job is excused.
        standby.take_over()

    async def cut_off(seconds: float) -> None:
        """The first outage is a failover, and the rest restart the new primary."""
        with trio.CancelScope(shield=True):
            if standby.port != primary.port:
                await trio.to_thread.run_sync(fail_over)
                return
            await trio.to_thread.run_sync(standby.stop, next(modes))
            await trio.sleep(seconds)
            await trio.to_thread.run_sync(standby.start)

    with Cluster() as primary, Standby(primary) as standby:
        report = trio.run(partial(run, primary.create_database(), outage=cut_off))
        return report, {"the standby took over": standby.port == primary.port}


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
