"""`actors limits`, and its subcommands."""

import functools
from collections.abc import Iterable
from typing import Any

import click

import actors
from actors.cli import options
from actors.cli.exits import note, safe
from actors.cli.options import Command, Database, ListByDefault, in_trio, with_database
from actors.cli.output import note_unknown_names, print_json, print_table
from actors.ops.limits import LimitRef, bounds, in_force


@click.group(cls=ListByDefault)
def limits() -> None:
    """List rates and caps, and override them without a deploy.

    With no command, this lists them. Options go after the command.
    """


@limits.command("list")
@with_database
@options.as_json
@in_trio
async def list_all(database: Database, as_json: bool) -> None:
    """Print each limit's declared value, its override and its present use."""
    async with database.open() as client:
        found = await client.limits()
    if as_json:
        print_json(found)
    elif found:
        print_limits(found)
    else:
        note("There are no limits. A worker stores those of its tasks and queues as it starts.")


def print_limits(found: Iterable[actors.LimitInfo]) -> None:
    heading = "LIMIT ON", "KEY", "DECLARED", "OVERRIDE", "IN USE", "RATE USED", "PENDING", "HELD BY"
    print_table([heading, *map(_row, found)])


def _row(info: actors.LimitInfo) -> tuple[object, ...]:
    [(kind, name)] = LimitRef.of(info)._replace(key=None).arguments.items()
    return (
        f"{kind} {name}",
        "(each)" if info.per_key else info.key,
        bounds(info.declared) or None,
        bounds(info.override) or None,
        info.in_use,
        info.rate_used,
        info.pending,
        info.hold and info.hold.reason,
    )


def _with_target(command: Command) -> Command:
    """Adds the options that name a limit, and passes them as `target`."""

    @options.filter_option("--limit", type=options.name, metavar="NAME", help="An actors.Limit.")
    @options.filter_option("--queue", type=options.name, help="A queue's own limits.")
    @options.filter_option(
        "--task", type=options.name, help="A task's own limits, by its stored name."
    )
    @options.filter_option("--key", type=options.name, help="Only for this key.")
    @functools.wraps(command)
    def run(*arguments: Any, **given: Any) -> Any:
        target = LimitRef(*map(given.pop, LimitRef._fields))
        if not target.is_valid:
            raise click.UsageError("Give exactly one of --limit, --queue and --task.")
        return command(*arguments, target=target, **given)

    return run


def _cap(text: str) -> int:
    return 0 if text == "none" else options.whole(0, 2**53)(text)


@limits.command("set")
@with_database
@_with_target
@click.option("--rate", metavar="RATE", help='As in 100/m. "none" lifts the rate.')
@click.option("--burst", type=options.whole(0), metavar="N", help="Added to --rate after a lull.")
@click.option("--max-concurrent", type=_cap, metavar="N", help='"none", or 0, lifts the cap.')
@in_trio
async def set_one(
    database: Database,
    target: LimitRef,
    rate: str | None,
    burst: int | None,
    max_concurrent: int | None,
) -> None:
    """Override a limit on all workers, across deploys, until it is reset.

    What you leave out stays as it is. To start no jobs at all, use `actors pause`.

    \b
      actors limits set --limit model-tokens --rate 60000/m
      actors limits set --task app.sync --key acme --max-concurrent 1
    """
    if rate is None and max_concurrent is None:
        raise click.UsageError("Give --rate, --max-concurrent or both.")
    if burst and rate in (None, "none"):
        raise click.UsageError("A --burst needs a --rate.")
    new_rate = actors.Rate(rate, burst) if rate and burst else rate
    async with database.open() as client:
        await client.set_limit(**target.arguments, rate=new_rate, max_concurrent=max_concurrent)
        click.echo(safe(in_force(target, await client.limits())))
        if max_concurrent == 0:
            note("The cap is lifted. To start no jobs at all, use `actors pause`.")
        await note_unknown_names(client, {"key": target.key})


@limits.command()
@with_database
@_with_target
@in_trio
async def reset(database: Database, target: LimitRef) -> None:
    """End an override, so that what the code declares holds again."""
    async with database.open() as client:
        had_one = await client.reset_limit(**target.arguments)
        found = await client.limits()
    click.echo("Ended the override." if had_one else "There was no such override.")
    click.echo(safe(in_force(target, found)))
    for other in (LimitRef.of(info) for info in found if info.override):
        if other._replace(key=None) == target._replace(key=None):
            note(f"Still overridden: {other}")
