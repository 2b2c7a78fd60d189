"""`actors enqueue`."""

import json
import re
from datetime import datetime
from typing import Any, BinaryIO

import cattrs
import click
import trio

import actors
from actors.cli.calls import CallReader
from actors.cli.exits import Exit, Failure, note
from actors.cli.modules import import_target
from actors.cli.options import ROW_ID, Database, cost, duration, given, name, with_database
from actors.cli.output import note_new_queue, plain
from actors.spelling import plural


def instant(text: str) -> datetime:
    when = datetime.fromisoformat(text)
    if when.tzinfo is None:
        raise click.BadParameter(
            f"{text!r} has no time zone; write it as 2030-01-31T09:00+02:00, or with Z"
        )
    return when


def import_converter(target: str) -> cattrs.Converter:
    module, attribute = import_target(target)
    converter = getattr(module, attribute, None)
    if not isinstance(converter, cattrs.Converter):
        raise Failure(f"{target!r} is not a cattrs.Converter; name one as in app.types:converter")
    return converter


@click.command()
@click.argument("target", metavar="MODULE[:TASK]")
@click.argument("arguments", required=False)
@with_database
@click.option("--file", "-f", type=click.File("rb"), help="JSON Lines; - is standard input.")
@click.option("--wait", is_flag=True, help="Wait, and print each result as JSON instead of its id.")
@click.option("--converter", "converter_name", metavar="MODULE:NAME", help="For your own types.")
@click.option("--queue", type=name, help="Instead of the task's queue.")
@click.option("--priority", type=int, help="Higher runs first.")
@click.option("--timeout", type=duration, help="The limit on each attempt.")
@click.option("--delay", type=duration, help="Do not start for this long.")
@click.option("--run-at", type=instant, help="Do not start before this ISO 8601 time, with a zone.")
@click.option("--expires-in", type=duration, help="Cancel if not started within this time.")
@click.option("--key", type=name, help="The value for per-key limits.")
@cost
@click.option("--unique-key", type=name, help="Resolve to the unfinished job that holds this.")
@click.option("--unique-for", type=duration, help="Also to one that completed this recently.")
@click.option("--on-duplicate", type=click.Choice(["keep", "replace"]), help="[default: keep]")
@click.option("--max-delay", type=duration, help="Replacing puts it off for at most this long.")
@click.option("--tag", "tags", type=name, multiple=True, help="To find it by. May be repeated.")
@click.option("--depends-on", type=ROW_ID, multiple=True, metavar="ID", help="Run after this job.")
@click.option("--fail-fast/--no-fail-fast", default=None, help="Whether a failed child ends all.")
def enqueue(
    database: Database,
    target: str,
    arguments: str | None,
    file: BinaryIO | None,
    wait: bool,
    converter_name: str | None,
    **options: Any,
) -> None:
    """Store jobs, all or none, and print their ids.

    \b
    One call, with its arguments by name:
      actors enqueue tasks:resize '{"path": "cat.png"}' --priority 5
    One such object on each line:
      actors enqueue tasks:resize --file sizes.jsonl
    Lines that name their own task and options:
      actors enqueue tasks --file jobs.jsonl
      {"task": "resize", "arguments": {"path": "cat.png"}, "delay": "5m"}
    """
    options = given(options)
    if file and arguments is not None:
        raise click.UsageError("Give ARGUMENTS or --file, not both.")
    if file and "unique_key" in options:
        raise click.UsageError('One --unique-key would merge all lines; give each a "unique_key".')
    if not file and not target.partition(":")[2]:
        raise click.UsageError("Name the task, as MODULE:TASK, or give --file.")
    converter = database.converter if converter_name is None else import_converter(converter_name)
    reader = CallReader(*import_target(target), options, converter)
    source = None
    if file:
        source = getattr(file, "name", "<stdin>")
        calls = reader.read_lines(file.read(), source)
    else:
        try:
            calls = {1: reader.read("{}" if arguments is None else arguments)}
        except ValueError as error:
            example = """; write the arguments as '{"name": "value"}'"""
            advice = example if str(error).startswith("not valid JSON") else ""
            raise Failure(f"{error}{advice}") from None
    if calls:
        trio.run(_store, database, converter, calls, source, options.get("queue"), wait)
    else:
        note("The input is empty; nothing was enqueued.")


async def _store(
    database: Database,
    converter: cattrs.Converter | None,
    calls: dict[int, actors.Call[Any]],
    source: str | None,
    queue: str | None,
    wait: bool,
) -> None:
    async with database.open(create=True, converter=converter) as client:
        await note_new_queue(client, queue)
        try:
            jobs = await client.enqueue_many(calls.values())
        except actors.ConfigError as error:
            lines = list(calls)
            message = re.sub(
                r"\bentry (\d+)",
                lambda entry: f"{source}, line {lines[int(entry[1])]}" if source else "the call",
                str(error),
                count=1,
            )
            raise Failure(f"{message}; nothing was enqueued") from None
        duplicates = sum(job.duplicate for job in jobs)
        matched = f"; {duplicates:,} matched an existing unique key" if duplicates else ""
        note(f"Enqueued {plural(len(jobs) - duplicates, 'job')} in {client.location}{matched}.")
        if wait:
            await _print_results(client, jobs)
        else:
            click.echo("\n".join(str(job.id) for job in jobs))


async def _print_results(client: actors.Client, jobs: list[actors.Job[Any]]) -> None:
    code = Exit.OK
    for job in jobs:
        try:
            await client.job(job.id).result()
            result = (await job.info()).result  # As it is stored, which is JSON.
        except (actors.JobFailed, actors.JobCancelled) as error:
            note(f"Error: {error}")
            result, code = None, Exit.REFUSED  # A null keeps results in step with lines.
        click.echo(json.dumps(plain(result)))
    click.get_current_context().exit(code)
