"""The `stream` command."""

import json
from collections.abc import AsyncIterator
from typing import Any

import click

import actors
from actors.cli.exits import note
from actors.cli.options import ROW_ID, Database, in_trio, whole, with_database
from actors.cli.output import plain


@click.command()
@click.argument("job_id", metavar="ID", type=ROW_ID)
@click.option("--after", type=whole(0), default=0, help="Leave out the items up to this number.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing until the job ends.")
@with_database
@in_trio
async def stream(database: Database, job_id: int, after: int, follow: bool) -> None:
    """Print what a job has emitted, as a JSON object on each line."""
    async with database.open() as client:
        job = client.job(job_id)
        async for item in (_live if follow else _stored)(job, after):
            if skipped := item.number - after - 1:
                note(f"({skipped:,} items were dropped here: a stream keeps only its end.)")
            click.echo(json.dumps(plain(item), default=str))
            after = item.number


async def _stored(job: actors.Job[Any], after: int) -> AsyncIterator[actors.StreamItem[Any]]:
    while page := await job.emitted(after):
        for item in page:
            yield item
        after = page[-1].number


async def _live(job: actors.Job[Any], after: int) -> AsyncIterator[actors.StreamItem[Any]]:
    while True:
        try:
            async for item in job.stream(after):
                yield item
            return
        except actors.StreamTruncated as error:
            after = error.first - 1
