"""`actors schedules`, and its subcommands."""

from typing import Any

import click
import trio

import actors
from actors.cli import options
from actors.cli.calls import CallReader
from actors.cli.enqueue import import_converter
from actors.cli.exits import Failure, note, safe
from actors.cli.modules import import_target
from actors.cli.options import Database, ListByDefault, duration, given, in_trio, with_database
from actors.cli.output import note_new_queue, print_json, print_table
from actors.ops.schedules import source, timing

_name = click.argument("name", type=options.name)


@click.group(cls=ListByDefault)
def schedules() -> None:
    """List, set, pause, run and delete schedules.

    With no command, this lists them. Options go after the command.
    """


@schedules.command("list")
@with_database
@options.as_json
@in_trio
async def list_all(database: Database, as_json: bool) -> None:
    """Print each schedule, stored or in code, with its last and next tick."""
    async with database.open() as client:
        found = await client.schedules()
    if as_json:
        return print_json(found)
    if not found:
        return note("There are no schedules.")
    rows = [
        (x.name, timing(x), x.task, source(x), x.last_at, x.last_job_id, _next_tick(x))
        for x in found
    ]
    print_table([("NAME", "WHEN", "TASK", "FROM", "LAST TICK", "LAST JOB", "NEXT TICK"), *rows])


def _next_tick(schedule: actors.ScheduleInfo) -> object:
    if schedule.paused:
        return "paused"
    return schedule.next_at if schedule.stored or schedule.in_code else "no worker has it"


@schedules.command("set")
@_name
@click.argument("when", type=options.name)
@click.argument("target", metavar="MODULE:TASK")
@click.argument("arguments", default="{}")
@with_database
@click.option("--tz", help="The zone in which cron is read.  [default: UTC, or Django's TIME_ZONE]")
@click.option("--converter", "converter_name", metavar="MODULE:NAME", help="For your own types.")
@click.option("--queue", type=options.name, help="Instead of the task's queue.")
@click.option("--priority", type=int, help="Higher runs first.")
@click.option("--timeout", type=duration, help="The limit on each attempt.")
@click.option("--expires-in", type=duration, help="Cancel a job that has not started by then.")
@click.option("--key", type=options.name, help="The value for per-key limits.")
@options.cost
@click.option("--unique-key", type=options.name, help="Skip ticks while a job has this.")
@click.option("--tag", "tags", type=options.name, multiple=True, help="May be repeated.")
def set_one(
    database: Database,
    name: str,
    when: str,
    target: str,
    arguments: str,
    tz: str | None,
    converter_name: str | None,
    **call_options: Any,
) -> None:
    """Store a schedule, or change one.

    WHEN is a cron expression or an interval. A stored schedule beats one of its name in code.

    \b
      actors schedules set nightly '0 2 * * *' tasks:back_up '{"what": "all"}'
      actors schedules set poll 30s tasks:poll --unique-key poll
    """
    if not target.partition(":")[2]:
        raise click.UsageError("Name the task, as MODULE:TASK.")
    is_cron = when.lstrip().startswith("@") or "*" in when or len(when.split()) > 2
    try:
        cron_or_seconds = when if is_cron else duration(when)
    except click.BadParameter as error:
        raise Failure(f"{error.message}, or give cron as in '0 2 * * *'") from None
    project = options.current_project()
    tz = tz or (project.time_zone() if project else "UTC")
    converter = database.converter if converter_name is None else import_converter(converter_name)
    reader = CallReader(*import_target(target), given(call_options), converter)
    try:
        schedule = actors.Schedule(name, cron_or_seconds, reader.read(arguments), tz)
    except ValueError as error:
        raise Failure(str(error)) from None

    async def store() -> None:
        async with database.open(converter=converter) as client:
            await note_new_queue(client, call_options["queue"])
            await client.set_schedule(schedule)
            await _report(client, name, f"Stored the schedule {name!r}.")

    trio.run(store)


@schedules.command()
@_name
@with_database
@in_trio
async def pause(database: Database, name: str) -> None:
    """Stop a schedule's ticks, across deploys too."""
    async with database.open() as client:
        changed = await client.pause_schedule(name)
    _say(f"Paused the schedule {name!r}." if changed else f"The schedule {name!r} stays paused.")


@schedules.command()
@_name
@with_database
@in_trio
async def resume(database: Database, name: str) -> None:
    """Go on from the next tick, and skip those that were missed."""
    async with database.open() as client:
        if await client.resume_schedule(name):
            await _report(client, name, f"Resumed the schedule {name!r}.")
        else:
            await _report(client, name, f"The schedule {name!r} was not paused.")


@schedules.command()
@_name
@with_database
@in_trio
async def run(database: Database, name: str) -> None:
    """Enqueue a schedule's call now, and print the job's id."""
    async with database.open() as client:
        job = await client.run_schedule(name)
    if job.duplicate:
        note(f"Job {job.id} has the call's unique key and has not ended, so no new job was made.")
    click.echo(job.id)


@schedules.command()
@_name
@with_database
@in_trio
async def delete(database: Database, name: str) -> None:
    """Delete a stored schedule, or one that no worker has any more."""
    async with database.open() as client:
        await client.delete_schedule(name)
        await _report(client, name, f"Deleted the schedule {name!r}.", deleted=True)


async def _report(client: actors.Client, name: str, done: str, *, deleted: bool = False) -> None:
    """Say what was done, and what the schedule will do now."""
    _say(done)
    for schedule in await client.schedules():
        if schedule.name != name:
            continue
        if deleted:
            _say("The one of that name in the workers' code holds again.")
        elif schedule.stored and schedule.in_code:
            _say("It beats the one of that name in the workers' code, until it is deleted.")
        if schedule.paused:
            _say("It is paused.")
        elif schedule.next_at:
            _say(f"Its next tick is at {schedule.next_at.astimezone().isoformat(' ', 'seconds')}.")
        elif not (schedule.stored or schedule.in_code):
            _say("It will not tick until a worker that has it runs.")


def _say(text: str) -> None:
    click.echo(safe(text))
