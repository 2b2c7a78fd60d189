"""A million jobs of release 0.1.0 are migrated: `python -m tests.soak_upgrade [DATABASE]`."""

import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import trio

import actors
from tests.compat.release import released
from tests.compat.test_tables import describe
from tests.compat.test_upgrade import KILL_POINTS, kill_an_upgrade
from tests.support.connections import connect
from tests.support.postgres import Cluster
from tests.support.waiting import result

WRITER = Path(__file__).parent / "compat" / "writer.py"
COLUMNS = "id, state, queue, task, key, run_at, failures, arguments, result, errors"


@actors.task(name="double")
async def double(number: int) -> int:
    return 2 * number


@actors.task(queue="new")
async def workflow() -> int:
    return await actors.current_job().call("double", double.bind(21).options(queue="new"))


def fingerprint(url):
    """The number of jobs, and a hash of what they hold."""
    count, digest = 0, hashlib.sha256()
    with connect(url) as connection:
        page = f"SELECT {COLUMNS} FROM actors_jobs WHERE id > {{}} ORDER BY id LIMIT 50000"
        rows = [(0,)]
        while rows := connection.execute(page.format(rows[-1][0])).fetchall():
            count += len(rows)
            digest.update(repr(rows).encode())
    return count, digest.hexdigest()


async def upgrade(url, jobs):
    before, tables = fingerprint(url), describe(url)
    assert before[0] == jobs
    for statements in KILL_POINTS:
        await kill_an_upgrade(url, statements)
        assert describe(url) == tables
    began = time.monotonic()
    async with actors.open_client(url) as client:
        seconds = time.monotonic() - began
        assert describe(url) != tables and fingerprint(url) == before
        counts = (await client.snapshot()).counts
        assert sum(counts.values()) == jobs
        waiting = await client.find(queue="sample")
        async with actors.open_worker(client, [double, workflow], queues=["sample", "new"]):
            assert await result(await client.enqueue(workflow.bind())) == 42
            results = [await result(client.job(job.id)) for job in waiting]
        assert results == [2 * job.arguments["number"] for job in waiting] != []
    states = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    click.echo(f"{jobs:,} jobs ({states}) are unchanged after {len(KILL_POINTS)} killed migrations")
    click.echo(f"Opening and migrating took {seconds:.2f} s")


def soak(url, jobs, folder):
    released("0.1.0", "actors").extractall(folder)
    environment = os.environ | {"PYTHONPATH": folder}
    subprocess.run([sys.executable, WRITER, url, str(jobs)], env=environment, check=True)
    trio.run(upgrade, url, jobs)


@click.command(help=__doc__)
@click.argument("databases", nargs=-1, type=click.Choice(["sqlite", "postgres"]))
@click.option("--jobs", type=click.IntRange(min=10_000), default=1_000_000, show_default=True)
def main(databases: tuple[str, ...], jobs: int) -> None:
    for database in databases or ("sqlite", "postgres"):
        click.echo(f"Upgrade on {database}")
        with tempfile.TemporaryDirectory() as folder:
            if database == "sqlite":
                soak(f"{folder}/jobs.db", jobs, folder)
            else:
                with Cluster() as cluster:
                    soak(cluster.create_database(), jobs, folder)


if __name__ == "__main__":
    main()
