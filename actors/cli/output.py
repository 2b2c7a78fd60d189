"""Tables, JSON and progress. Everything printed here may hold users' text."""

import dataclasses
import json
import logging
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from types import NoneType
from typing import Any

import click
from rich.cells import cell_len

import actors
from actors.cli.exits import note
from actors.ops.names import queue_meant, unknown_names
from actors.spelling import plural

_CLEAR_LINE = "\r\x1b[K"


def plain(value: Any) -> Any:
    """A record as JSON data."""
    if dataclasses.is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {x if isinstance(x, str) else str(x): plain(each) for x, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # JSON has no such numbers, so they become strings.
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, datetime) else value


def print_json(value: Any) -> None:
    click.echo(json.dumps(plain(value), indent=2))


@contextmanager
def printing_json_list() -> Iterator[Callable[[Any], None]]:
    """Print what `print_json` would for a list, an item at a time."""
    is_empty = True

    def print_item(value: Any) -> None:
        nonlocal is_empty
        item = json.dumps(plain(value), indent=2).replace("\n", "\n  ")
        click.echo(f"{'[' if is_empty else ','}\n  {item}", nl=False)
        is_empty = False

    yield print_item
    click.echo("[]" if is_empty else "\n]")


def print_table(rows: Iterable[Sequence[object]], *, heading: bool = True) -> None:
    """Columns that hold numbers are set to the right. Nothing wraps, so a row suits grep."""
    values = list(rows)
    cells = [[_cell(value) for value in row] for row in values]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    kinds = [{type(row[n]) for row in values[1:]} for n in range(len(widths))]
    numeric = [each <= {int, NoneType} and int in each for each in kinds]
    for number, row in enumerate(cells):
        line = "  ".join(
            " " * gap + cell if right else cell + " " * gap
            for cell, width, right in zip(row, widths, numeric, strict=True)
            for gap in [width - cell_len(cell)]
        )
        click.secho(line.rstrip(), bold=(heading and number == 0) or None)


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone().isoformat(" ", "seconds")
    return "-" if value is None else actors.printable(str(value))


@contextmanager
def status_line(*, quiet_for: float = 1.0) -> Iterator[Callable[[str], None]]:
    """On standard error: in place on a terminal, else a line each second after `quiet_for`."""
    in_place = sys.stderr.isatty()
    next_at = time.monotonic() + quiet_for

    def show(text: str) -> None:
        nonlocal next_at
        if in_place:
            click.echo(f"{_CLEAR_LINE}{text}...", err=True, nl=False)
        elif time.monotonic() >= next_at:
            next_at = time.monotonic() + 1
            click.echo(f"{text}...", err=True)

    try:
        yield show
    finally:
        if in_place:
            click.echo(_CLEAR_LINE, err=True, nl=False)


@contextmanager
def progress(verb: str) -> Iterator[Callable[[int], None]]:
    """A running count of jobs, which is also reported if the work stops early."""
    done = 0

    def update(count: int) -> None:
        nonlocal done
        done = count
        show(f"{verb} {plural(done, 'job')}")

    try:
        with status_line() as show:
            yield update
    except BaseException:
        if done:
            note(f"{verb} at least {plural(done, 'job')} before stopping.")
        raise


async def note_unknown_names(client: actors.Client, filters: Mapping[str, Any]) -> None:
    """Point out a queue, task or key that may be misspelt."""
    for remark in await unknown_names(client, filters):
        note(f"Note: {remark}")


async def note_new_queue(client: actors.Client, queue: str | None) -> None:
    """Call this before the queue has its first job."""
    if queue and (meant := await queue_meant(client, queue)):
        note(f"Note: the queue {queue!r} is new; did you mean {meant!r}?")


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"Note: {record.getMessage()}")


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    """What the library would log is for the person at the terminal."""
    logger, handler = logging.getLogger("actors"), _NoteHandler(logging.WARNING)
    propagate, logger.propagate = logger.propagate, False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate
