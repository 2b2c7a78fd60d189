"""The `copy` command."""

import sys
import time

import click

import actors
from actors.cli import options
from actors.cli.exits import note
from actors.cli.options import in_trio
from actors.cli.output import counted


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
    with _Progress() as progress:
        jobs = await actors.copy_database(source, target, **schemas, on_progress=progress.show)
    click.echo(f"Moved {counted(jobs)}. Start workers and clients on the new database.")


class _Progress:
    """On standard error: in place on a terminal, else a line each second."""

    def __init__(self) -> None:
        self._in_place = sys.stderr.isatty()
        self._shown_at: float | None = None

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._in_place:
            click.echo("\r\x1b[K", err=True, nl=False)
        if error and self._shown_at is not None:
            note("The copy is unfinished. Run the same command to go on, or add --undo.")

    def show(self, table: str, rows: int, total: int | None) -> None:
        text = f"Copied {rows:,} of {counted(total)}" if total else f"Copied {table}: {rows:,}"
        if self._in_place:
            click.echo(f"\r\x1b[K{text}...", err=True, nl=False)
        elif self._shown_at is None or time.monotonic() - self._shown_at >= 1:
            click.echo(f"{text}...", err=True)
        else:
            return
        self._shown_at = time.monotonic()
