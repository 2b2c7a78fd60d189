"""The `logs` command."""

import json
from typing import Any

import click
import trio

import actors
from actors.cli.exits import note
from actors.cli.options import ROW_ID, Database, in_trio, with_database
from actors.cli.output import plain
from actors.ops.output import log_line

_POLL_SECONDS = 0.25


@click.command()
@click.argument("job_id", metavar="ID", type=ROW_ID)
@click.option("--follow", "-f", is_flag=True, help="Go on printing until the job ends.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object on each line.")
@with_database
@in_trio
async def logs(database: Database, job_id: int, follow: bool, as_json: bool) -> None:
    """Print the latest 1,000 lines that a job has logged."""
    printed, over = 0, trio.Event()
    async with database.open() as client, actors.unwrapped_nursery() as nursery:
        job = client.job(job_id)
        if follow:
            nursery.start_soon(_wait_for_end, job, over)
        else:
            over.set()
        while True:
            is_last_read = over.is_set()
            for line in await job.logs(after=printed):
                if skipped := line.number - printed - 1:
                    note(f"({skipped:,} lines were dropped here: a job keeps only its latest.)")
                click.echo(json.dumps(plain(line)) if as_json else log_line(line))
                printed = line.number
            if is_last_read:
                break
            with trio.move_on_after(_POLL_SECONDS):
                await over.wait()
    if not printed:
        note(f"Job {job_id} has logged nothing through current_job().logger.")


async def _wait_for_end(job: actors.Job[Any], over: trio.Event) -> None:
    async for _ in job.watch():
        pass
    over.set()
