"""The `copy` command."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

import actors
from actors.cli import options
from actors.cli.exits import note
from actors.cli.options import in_trio
from actors.cli.output import status_line
from actors.spelling import plural


@click.command()
@click.argument("source", metavar="FROM", type=options.name)
@click.argument("target", metavar="TO", type=options.name, required=False)
@click.option(
    "--schema",
    envvar="ACTORS_SCHEMA",
    show_envvar=True,
    type=options.name,
    help="The PostgreSQL schema of the tables, on either side.",
)
@click.option("--from-schema", type=options.name, help="Instead of --schema, for FROM.")
@click.option("--to-schema", type=options.name, help="Instead of --schema, for TO.")
@click.option("--undo", is_flag=True, help="Reopen FROM, and empty TO if the copy is unfinished.")
@in_trio
async def copy(
    source: str,
    target: str | None,
    schema: str | None,
    from_schema: str | None,
    to_schema: str | None,
    undo: bool,
) -> None:
    """Move everything to another database, with the same ids.

    FROM and TO are each a SQLite file or postgresql://... Stop FROM's workers first. It keeps its
    data, but takes no more jobs or workers. If the copy is interrupted, run it again.
    """
    schemas = {"source_schema": from_schema or schema, "target_schema": to_schema or schema}
    if undo:
        if not await actors.undo_copy(source, target, **schemas):
            return click.echo("There was no copy to undo.")
        click.echo("The source takes jobs and workers again.")
        return note("If the copy had finished, both databases have its jobs: run workers on one.")
    if target is None:
        raise click.UsageError("Name the database to copy to, as in `actors copy jobs.db TO`.")
    with _progress() as progress:
        jobs = await actors.copy_database(source, target, **schemas, on_progress=progress)
    click.echo(f"Moved {plural(jobs, 'job')}. Start workers and clients on the new database.")


@contextmanager
def _progress() -> Iterator[Callable[[str, int, int | None], None]]:
    has_begun = False

    def update(table: str, rows: int, total: int | None) -> None:
        nonlocal has_begun
        has_begun = True
        show(f"Copied {rows:,} of {plural(total, 'job')}" if total else f"Copied {table}: {rows:,}")

    try:
        with status_line(quiet_for=0) as show:
            yield update
    except BaseException:
        if has_begun:
            note("The copy is unfinished. Run the same command to go on, or add --undo.")
        raise
