"""The `signal` command."""

import click

import actors
from actors.cli import options
from actors.cli.exits import Exit, Failure, note, safe
from actors.cli.options import ROW_ID, Database, in_trio, with_database
from actors.ops.parsing import parse_json


@click.command()
@click.argument("job_id", metavar="ID", type=ROW_ID)
@click.argument("name", type=options.name)
@click.argument("text", metavar="[JSON]", default="null")
@click.option(
    "--unique-key", type=options.name, metavar="KEY", help="Send it only once with this key."
)
@with_database
@in_trio
async def signal(
    database: Database, job_id: int, name: str, text: str, unique_key: str | None
) -> None:
    """Send a signal for a workflow to receive.

    Its value is JSON, and null if left out. Put -- before a negative number.
    """
    try:
        value = parse_json(text)
    except ValueError as error:
        raise Failure(safe(f"""{error}; write a value as true, 42 or '"some text"'""")) from None
    async with database.open() as client:
        job = client.job(job_id)
        awaited = _awaited_signals(await job.info())
        if await job.signal(name, value, unique_key):
            click.echo(safe(f"Sent {name!r} to job {job_id}."))
            # A receive of several signals is shown under all their names, with commas between.
            if awaited and not any(f", {name}, " in f", {names}, " for names in awaited):
                others = " or ".join(map(repr, awaited))
                note(f"Note: it is unread for now, since the job waits for {others}.")
            return
        state = (await job.info()).state
    if state.finished or unique_key is None:
        raise Failure(f"job {job_id} has ended, so it takes no signals", Exit.REFUSED)
    # As with a duplicate enqueue, a script that is run again has got what it wanted.
    click.echo(safe(f"Job {job_id} already has a signal with the key {unique_key!r}."))


def _awaited_signals(job: actors.JobInfo) -> list[str]:
    return [step.name for step in job.steps if step.kind == "receive" and not step.ended_at]
