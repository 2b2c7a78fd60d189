"""Options and value types that several commands share."""

import functools
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol, TypeVar

import cattrs
import click
import trio

import actors
from actors.cli import passwords
from actors.ops import parsing
from actors.spelling import nearest

Command = Callable[..., Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Database:
    url: str
    schema: str | None = None
    converter: cattrs.Converter | None = None
    headers: Callable[[], Mapping[str, str]] | None = None

    def open(
        self, *, create: bool = False, converter: cattrs.Converter | None = None
    ) -> AbstractAsyncContextManager[actors.Client]:
        converter = converter or self.converter
        return actors.open_client(
            self.url, schema=self.schema, create=create, converter=converter, headers=self.headers
        )


class Project(Protocol):
    """A framework's project that runs the commands, as Django's `manage.py actors` does."""

    @property
    def command(self) -> Sequence[str]:
        """What stands for `actors` when another process is started."""

    def database(self) -> Database: ...

    def tasks(self, modules: Sequence[ModuleType]) -> list[actors.Task[..., Any, Any]]:
        """Those of these modules, or with no modules, all that the project has."""

    def worker_options(self) -> dict[str, Any]: ...

    def schedules(self) -> list[actors.Schedule]: ...

    def time_zone(self) -> str: ...


def current_project() -> Project | None:
    project: Project | None = click.get_current_context().obj
    return project


class _DatabaseOption(click.Option):
    """In a project the settings decide, so that commands cannot part from the application."""

    def handle_parse_result(
        self, ctx: click.Context, opts: Mapping[str, Any], args: list[str]
    ) -> tuple[Any, list[str]]:
        if ctx.obj is None:
            return super().handle_parse_result(ctx, opts, args)
        if self.name in opts:
            ctx.fail(f"{self.opts[0]} comes from the project's settings here; leave it out.")
        return None, args

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        return super().get_help_record(ctx) if ctx.obj is None else None


class ListByDefault(click.Group):
    """A group that runs its `list` when no command is named."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names):
            args = ["list", *args]
        is_known = args[0] in self.commands or ctx.resilient_parsing
        if not is_known and (near := nearest(args[0], self.commands)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {near!r}?")
        return super().parse_args(ctx, args)


def whole(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    """Like click.IntRange, but it keeps these long bounds out of `--help`."""
    bounds = click.IntRange(least, most)

    def integer(text: str) -> int:
        return int(bounds(click.INT(text)))

    return integer


ROW_ID = whole(1, 2**63 - 1)
"""The id of a job or a worker."""


def _as_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Click would drop the message of a `ValueError`."""

    @functools.wraps(parse)
    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert


duration = _as_type(parsing.duration)
time_or_age = _as_type(parsing.time_or_age)


def positive_duration(text: str) -> float:
    if not (seconds := duration(text)):
        raise click.BadParameter("it must be more than zero")
    return seconds


def name(text: str) -> str:
    # An unset shell variable must not turn a filter into no filter.
    if not text:
        raise click.BadParameter("it is empty")
    return text


def stack(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator from several, which `--help` lists in this order."""
    return lambda command: functools.reduce(lambda f, wrap: wrap(f), reversed(decorators), command)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were set, so that the library's own defaults hold for the rest."""
    return {option: value for option, value in options.items() if value not in (None, ())}


def with_database(command: Command) -> Command:
    """Adds --db and --schema, and passes them first, as a `Database`."""

    @click.option(
        "--db",
        cls=_DatabaseOption,
        envvar="ACTORS_DB",
        show_envvar=True,
        required=True,
        type=name,
        metavar="URL",
        help="A SQLite file, or postgresql://...",
    )
    @click.option(
        "--schema",
        cls=_DatabaseOption,
        envvar="ACTORS_SCHEMA",
        show_envvar=True,
        type=name,
        help="The PostgreSQL schema that holds the tables.",
    )
    @functools.wraps(command)
    def run(db: str = "", schema: str | None = None, **options: Any) -> Any:
        project = current_project()
        database = project.database() if project else Database(db, schema)
        passwords.remember_those_in(database.url)
        return command(database, **options)

    return run


def in_trio(command: Callable[..., Awaitable[None]]) -> Command:
    @functools.wraps(command)
    def run(*arguments: Any, **options: Any) -> None:
        trio.run(functools.partial(command, *arguments, **options))

    return run


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _costs(
    ctx: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, int] | None:
    costs: dict[str, int] = {}
    for text in values:
        if not (match := re.fullmatch(r"(.+)=([0-9]{1,20})", text, re.DOTALL)):
            raise click.BadParameter(f"{text!r} is not NAME=N; write it as model-tokens=1200")
        if match[1] in costs:
            raise click.BadParameter(f"the limit {match[1]!r} is given twice")
        costs[match[1]] = int(match[2])
    return costs or None


cost = click.option(
    "--cost",
    metavar="NAME=N",
    multiple=True,
    callback=_costs,
    help="What it takes of a named limit, rather than 1. May be repeated.",
)


def _only_value(ctx: click.Context, option: click.Parameter, values: tuple[Any, ...]) -> Any:
    if len(values) > 1:
        raise click.BadParameter("give it once")
    return values[0] if values else None


def filter_option(flag: str, **settings: Any) -> Callable[[Command], Command]:
    """An option that refuses a repeat. Click would keep the last, and so act on other jobs."""
    return click.option(flag, multiple=True, callback=_only_value, **settings)


lane_filters = stack(
    filter_option("--queue", type=name, help="Only this queue."),
    filter_option(
        "--task", type=name, help="Only this task, by its stored name (module.function)."
    ),
    filter_option("--key", type=name, help="Only this key."),
)


def job_filters(*states: str) -> Callable[[Command], Command]:
    return stack(
        filter_option(
            "--state",
            type=click.Choice([str(state) for state in states], case_sensitive=False),
            help="Only jobs in this state.",
        ),
        lane_filters,
        filter_option("--parent", type=ROW_ID, metavar="ID", help="Only children of this job."),
        filter_option("--tag", type=name, help="Only jobs with this tag."),
        filter_option("--unique-key", type=name, help="Only jobs with this unique key."),
        filter_option(
            "--error",
            type=name,
            metavar="TEXT",
            help="Only jobs that had an error with this in its type or message.",
        ),
        filter_option(
            "--error-group",
            type=name,
            metavar="ID",
            help="Only the dead jobs of this group, which `actors errors` lists.",
        ),
        filter_option(
            "--since",
            type=time_or_age,
            metavar="WHEN",
            help="Only jobs enqueued since then: an age such as 2h, or an ISO 8601 time.",
        ),
        filter_option(
            "--until", type=time_or_age, metavar="WHEN", help="Only jobs enqueued before then."
        ),
    )
