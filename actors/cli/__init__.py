"""The `actors` command."""

import io
import os
import pkgutil
import sys
from typing import Any

import click

from actors.cli import passwords
from actors.cli.exits import reported
from actors.spelling import nearest

# Each is imported only when it is run, so that no command pays for another's libraries.
_COMMANDS = {
    "demo": "actors.cli.demo.command:demo",
    "worker": "actors.cli.worker.command:worker",
    "migrate": "actors.cli.steer:migrate",
    "enqueue": "actors.cli.enqueue:enqueue",
    "dashboard": "actors.cli.look:dashboard",
    "web": "actors.cli.web:web",
    "stats": "actors.cli.look:stats",
    "history": "actors.cli.history:history",
    "errors": "actors.cli.history:errors",
    "jobs": "actors.cli.look:jobs",
    "show": "actors.cli.look:show",
    "logs": "actors.cli.job_logs:logs",
    "stream": "actors.cli.stream:stream",
    "signal": "actors.cli.signal:signal",
    "cancel": "actors.cli.steer:cancel",
    "replay": "actors.cli.steer:replay",
    "run-now": "actors.cli.steer:run_now",
    "purge": "actors.cli.steer:purge",
    "pause": "actors.cli.steer:pause",
    "resume": "actors.cli.steer:resume",
    "limits": "actors.cli.limits:limits",
    "schedules": "actors.cli.schedules:schedules",
    "workers": "actors.cli.workers:workers",
    "drain": "actors.cli.workers:drain",
    "health": "actors.cli.workers:health",
    "copy": "actors.cli.copy:copy",
    "load": "actors.cli.load:load",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            command: click.Command = pkgutil.resolve_name(_COMMANDS[cmd_name])
            return command
        if not ctx.resilient_parsing and (near := nearest(cmd_name, _COMMANDS)):
            ctx.fail(f"No such command {cmd_name!r}. Did you mean {near!r}?")
        return None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Any argument may be a URL, and one in the wrong place is quoted in the error.
        for text in (*args, os.environ.get("ACTORS_DB", "")):
            passwords.remember_those_in(text)
        passwords.remember(os.environ.get("PGPASSWORD", ""))
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # Jobs may hold any text.
        with reported():
            try:
                return super().invoke(ctx)
            finally:
                print(end="", flush=True)  # At exit it would be too late to report a failure.


@click.group("actors", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="trio-actors")
def main() -> None:
    """Run, watch and steer durable jobs. `actors demo` needs no set-up."""
