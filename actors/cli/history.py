"""The commands about what has happened: `history` and `errors`."""

from datetime import datetime

import click

import actors
from actors.cli import options
from actors.cli.exits import note
from actors.cli.options import Database, in_trio, with_database
from actors.cli.output import note_unknown_names, print_json, print_table
from actors.ops.figures import span
from actors.ops.jobs import group_error

_ERROR_WIDTH = 100

_of_lane = options.stack(
    options.filter_option("--queue", type=options.name, help="Only this queue."),
    options.filter_option("--task", type=options.name, help="Only this task, by its stored name."),
)


@click.command()
@with_database
@click.option(
    "--since",
    type=options.time_or_age,
    default="1h",
    show_default=True,
    metavar="WHEN",
    help="An age such as 2h, or an ISO 8601 time.",
)
@click.option("--until", type=options.time_or_age, metavar="WHEN", help="[default: now]")
@click.option("--step", type=options.duration, help="[default: 1m, or 1h past two days]")
@_of_lane
@options.as_json
@in_trio
async def history(
    database: Database,
    since: datetime,
    until: datetime | None,
    step: float | None,
    as_json: bool,
    **lane: str | None,
) -> None:
    """Print the attempts of each minute or hour, and how long they waited and ran."""
    async with database.open() as client:
        periods = await client.history(since, until, step, lane["task"], lane["queue"])
        if not any(each.run_time or each.dead for each in periods):
            await note_unknown_names(client, lane)
    if as_json:
        return print_json(periods)
    heading = "START", "SUCCEEDED", "FAILED", "DEAD", "WAIT P50", "WAIT P99", "RUN P50", "RUN P99"
    rows = [
        (x.start, x.succeeded, x.failed, x.dead, *_times(x.wait_time), *_times(x.run_time))
        for x in periods
    ]
    print_table([heading, *rows])


def _times(times: actors.Percentiles | None) -> tuple[str | None, str | None]:
    return (span(times.p50), span(times.p99)) if times else (None, None)


@click.command()
@with_database
@_of_lane
@options.as_json
@in_trio
async def errors(database: Database, as_json: bool, **lane: str | None) -> None:
    """Count the dead jobs by cause.

    Give a group's id to `jobs`, `replay` or `purge`, as --error-group.
    """
    async with database.open() as client:
        if not (groups := await client.error_groups(lane["task"], lane["queue"])):
            await note_unknown_names(client, lane)
    if as_json:
        return print_json(groups)
    if not groups:
        return note("There are no dead jobs.")
    rows = [(x.id, x.count, x.task, x.last_at, group_error(x)[:_ERROR_WIDTH]) for x in groups]
    print_table([("GROUP", "JOBS", "TASK", "LAST", "LATEST ERROR"), *rows])
