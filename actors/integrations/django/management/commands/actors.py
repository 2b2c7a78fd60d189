"""`manage.py actors`: the `actors` command, on the project's database, tasks and settings."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from django.core.management.base import BaseCommand, CommandParser
from django.db import connections

from actors import Schedule, cli
from actors.cli.exits import Failure
from actors.cli.options import Database
from actors.integrations.django.config import database_url, read_config, time_zone
from actors.integrations.django.discovery import project_tasks
from actors.ops.discovery import AnyTask


@dataclass(frozen=True)
class _Project:
    command: Sequence[str]
    run_checks: Callable[[], None]

    def database(self) -> Database:
        config = read_config()
        return Database(database_url(), config.schema, config.converter, config.headers)

    def tasks(self, modules: Sequence[ModuleType]) -> list[AnyTask]:
        self.run_checks()
        tasks = project_tasks(modules)
        connections.close_all()  # Jobs run in other threads, and have their own.
        if not tasks:
            raise Failure("no tasks were found; put them in the tasks.py of an installed app")
        return tasks

    def worker_options(self) -> dict[str, Any]:
        return dict(read_config().worker_options)

    def schedules(self) -> list[Schedule]:
        return read_config().schedules

    def time_zone(self) -> str:
        return time_zone()


class Command(BaseCommand):
    help = "Runs, watches and steers the project's jobs."
    requires_system_checks = ()  # Only a worker runs them, so that the other commands are quick.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._program = [sys.executable, "-m", "django"]

    def run_from_argv(self, argv: list[str]) -> None:
        if argv == sys.argv:  # Start further workers as this one was, whatever manage.py does.
            self._program = [sys.executable, *sys.orig_argv[1 : 1 - len(argv)]]
        super().run_from_argv(argv)

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        return super().create_parser(prog_name, subcommand, add_help=False, **kwargs)

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("-h", "--help", action="store_true", help="List the commands.")
        parser.add_argument("args", nargs=argparse.REMAINDER, metavar="COMMAND")

    def handle(self, *args: str, **options: Any) -> None:
        # Django has acted on these two already, wherever they stand.
        djangos = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        djangos.add_argument("--settings")
        djangos.add_argument("--pythonpath", default=options["pythonpath"])
        known, arguments = djangos.parse_known_args(args)
        path = [f"--pythonpath={known.pythonpath}"] if known.pythonpath else []
        checks = (lambda: None) if options.get("skip_checks") else self.check
        project = _Project([*self._program, "actors", *path], checks)
        with (
            contextlib.redirect_stdout(options.get("stdout") or sys.stdout),
            contextlib.redirect_stderr(options.get("stderr") or sys.stderr),
        ):
            try:
                cli.main(
                    ["--help"] if options["help"] else arguments, "manage.py actors", obj=project
                )
            except SystemExit as end:
                if end.code:  # click exits even on success, which would end a caller's program.
                    raise
