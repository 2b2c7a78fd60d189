"""`actors demo`."""

import logging
import math
import signal
import sys
import tempfile
from pathlib import Path

import click
import trio

import actors
from actors.cli.demo import past, workload
from actors.cli.options import duration, in_trio
from actors.cli.probes.address import Address, address
from actors.cli.web import LOOPBACK, serve
from actors.cli.worker.stopping import SIGNALS

# Long enough for a first dead job, an open breaker and a heartbeat that carries statistics.
_PIPED_SECONDS = 3.0


@click.command()
@click.option("--seconds", type=duration, help="Stop after this long.  [default: never; piped, 3]")
@click.option("--web", is_flag=True, help="Serve the web page instead, with a made-up past.")
@click.option(
    "--listen",
    type=address,
    default=LOOPBACK,
    metavar="HOST:PORT",
    help="For --web.",
    show_default=True,
)
@in_trio
async def demo(seconds: float | None, web: bool, listen: Address) -> None:
    """Run a mixed workload under the dashboard, with no set-up.

    Two workers serve a temporary database, which is deleted at the end. If the output is not a
    terminal, the workload runs for a few seconds and one snapshot is printed.
    """
    from actors.dashboard import run_dashboard
    from actors.dashboard.terminal import is_interactive

    # Some jobs die on purpose, and their log records would land on the dashboard.
    logging.getLogger("actors").addHandler(logging.NullHandler())
    hang_up = () if sys.platform == "win32" else (signal.SIGHUP,)
    with (
        trio.open_signal_receiver(*SIGNALS, *hang_up) as signals,
        tempfile.TemporaryDirectory(prefix="actors-demo-") as directory,
    ):
        async with (
            actors.open_client(str(Path(directory, "demo.db"))) as client,
            actors.open_worker(
                client, workload.TASKS, concurrency=24, grace=0, schedules=workload.SCHEDULES
            ),
            actors.open_worker(client, workload.TASKS, concurrency=12, grace=0),
            actors.unwrapped_nursery() as nursery,
        ):

            async def stop_on_signal() -> None:
                await anext(signals)
                nursery.cancel_scope.cancel()

            nursery.start_soon(stop_on_signal)
            nursery.start_soon(workload.feed, client)
            if web:
                await past.make_up(client)
            elif not is_interactive():
                await trio.sleep(_PIPED_SECONDS if seconds is None else seconds)
                seconds = None
            with trio.move_on_after(math.inf if seconds is None else seconds):
                await (serve(client, listen, opens_browser=True) if web else run_dashboard(client))
            nursery.cancel_scope.cancel()
