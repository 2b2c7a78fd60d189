"""A million jobs move to PostgreSQL and back, through kills: `python -m tests.soak_copy`."""

import logging
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import click
import psutil
import trio

import actors
from tests.operating.population import UNIT, fingerprints, finish, populate
from tests.support.postgres import Cluster

MOST_MEGABYTES = 250


def run_copy(source, target, log, kill_after=None):
    """The command's peak memory, in MB. With `kill_after`, it dies past that many jobs."""
    peak = 0
    with open(log, "w+") as output:
        command = [sys.executable, "-m", "actors", "copy", source, target]
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            with open(log) as written:
                shown = re.findall(r"Copied ([\d,]+) of", text := written.read())
            if kill_after and shown and int(shown[-1].replace(",", "")) >= kill_after:
                process.kill()
                process.wait()
                return peak / 1e6
            time.sleep(0.02)
    assert process.returncode == 0, text
    assert not kill_after, "the copy ended before it could be killed; use more jobs"
    return peak / 1e6


def move(label, source, target, jobs, folder):
    began = time.monotonic()
    peaks = [run_copy(source, target, f"{folder}/log", after) for after in (jobs // 4, None)]
    seconds = time.monotonic() - began
    copied = fingerprints(target)
    assert copied == fingerprints(source)
    rows = sum(count for count, _ in copied.values())
    click.echo(f"{label}: {rows:,} rows in {seconds:.1f} s with a kill, in {max(peaks):.0f} MB")
    assert max(peaks) < MOST_MEGABYTES


@click.command(help=__doc__)
@click.option("--jobs", type=click.IntRange(min=100_000), default=1_000_000, show_default=True)
def main(jobs: int) -> None:
    logging.getLogger("actors").disabled = True  # It would name each job that is meant to die.
    units = jobs // UNIT
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster:
        first, server, last = f"{folder}/first.db", cluster.create_database(), f"{folder}/last.db"
        counts = trio.run(populate, first, units)
        click.echo(", ".join(f"{count:,} {state}" for state, count in counts.items()))
        move("SQLite to PostgreSQL", first, server, jobs, folder)
        move("PostgreSQL to SQLite", server, last, jobs, folder)
        trio.run(actors.undo_copy, server)  # So that the jobs can be seen to finish on both.
        for label, url in (("PostgreSQL", server), ("SQLite", last)):
            began = time.monotonic()
            trio.run(finish, url, units, None, 3600)
            click.echo(f"All finished on {label}, in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
