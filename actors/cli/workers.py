"""The commands about running workers: `workers`, `drain` and `health`."""

import os
import re
import socket
from collections.abc import Iterable

import click
import trio

import actors
from actors.cli import options
from actors.cli.exits import Exit, Failure, note, safe
from actors.cli.options import Database, in_trio, with_database
from actors.cli.output import print_json, print_table
from actors.cli.probes.status import LONGEST_STALL
from actors.ops.holds import old_transaction
from actors.ops.workers import status
from actors.spelling import plural


@click.command()
@with_database
@options.as_json
@in_trio
async def workers(database: Database, as_json: bool) -> None:
    """List the workers, with their ids."""
    async with database.open() as client:
        found = (await client.snapshot()).workers
    if as_json:
        print_json(found)
    else:
        print_workers(found)


def print_workers(found: Iterable[actors.WorkerInfo]) -> None:
    if rows := [(w.id, w.name, status(w), w.running, w.concurrency, w.heartbeat_at) for w in found]:
        print_table([("WORKER", "NAME", "STATUS", "RUNNING", "SLOTS", "HEARTBEAT"), *rows])
    else:
        click.echo("No worker is running.")


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True, type=options.ROW_ID)
@with_database
@in_trio
async def drain(database: Database, ids: tuple[int, ...]) -> None:
    """Stop workers as SIGTERM would, wherever they run.

    Each stops claiming within a second, and lets running jobs end. `actors workers` has the ids.
    """
    async with database.open() as client:
        known = {worker.id: worker for worker in (await client.snapshot()).workers}
        codes = [await _drain_one(client, each, known.get(each)) for each in dict.fromkeys(ids)]
    click.get_current_context().exit(max(codes))


async def _drain_one(client: actors.Client, id: int, worker: actors.WorkerInfo | None) -> Exit:
    if worker is None:
        note(f"Error: no worker has the id {id}; `actors workers` lists them")
        return Exit.NOT_FOUND
    if await client.drain_worker(id):
        running = plural(worker.running, "job")
        click.echo(safe(f"Asked worker {id} ({worker.name}) to drain, with {running} running."))
        return Exit.OK
    note(f"Error: worker {id} is not alive; any jobs that it had go to the other workers")
    return Exit.REFUSED


@click.command()
@click.option("--live", is_flag=True, help="Ask only whether a restart would help.")
@click.option(
    "--timeout",
    type=options.positive_duration,
    default="3s",
    show_default=True,
    metavar="DURATION",
    help="How long to wait for the database.",
)
@with_database
@in_trio
async def health(database: Database, live: bool, timeout: float) -> None:
    """Exit with 0 if a worker on this machine, or in this container, is ready.

    The code is 1 if there is none, or each is draining or silent, and 3 without the database.
    With --live, neither draining nor a database that is away counts as a failure.
    """
    try:
        snapshot = await _read_in_time(database, timeout)
    except actors.UpgradeBlocked:  # A rolling deploy stops the old workers once this passes.
        return click.echo("Waiting to upgrade the tables, until the older workers have left.")
    except actors.StoreError as error:
        if not live or _is_wrong_address(database, error):
            raise  # A mistyped address must not make a probe that always passes.
        return click.echo(safe(f"Taken to be live, since a restart would not cure this: {error}"))
    if warning := old_transaction(snapshot):
        click.echo(safe(warning))
    if not (ours := [worker for worker in snapshot.workers if _runs_here(worker)]):
        raise Failure(safe(f"no worker is running on {socket.gethostname()}"), Exit.REFUSED)
    if live:
        # A lease also runs out while the database takes no writes, which is not the worker's fault.
        silences = [(snapshot.at - worker.heartbeat_at).total_seconds() for worker in ours]
        is_well = max(silences) <= LONGEST_STALL
    else:
        is_well = any(worker.alive and not worker.draining for worker in ours)
    summary = ", ".join(f"worker {worker.id} is {status(worker)}" for worker in ours)
    if not is_well:
        raise Failure(summary, Exit.REFUSED)
    click.echo(f"{'Live' if live else 'Ready'}: {summary}.")


def _is_wrong_address(database: Database, error: actors.StoreError) -> bool:
    path = actors.sqlite_path(database.url)
    if path and not os.path.exists(os.path.expanduser(path)):
        return True
    return bool(re.search(r'has no actors tables|database ".*" does not exist', str(error)))


async def _read_in_time(database: Database, timeout: float) -> actors.Snapshot:
    with trio.move_on_after(timeout):
        async with database.open() as client:
            return await client.snapshot()
    raise actors.StoreError(f"the database did not answer within {timeout:g} s")


def _runs_here(worker: actors.WorkerInfo) -> bool:
    host, _, pid = worker.name.rpartition(":")
    if host != socket.gethostname():
        return False
    try:
        os.kill(int(pid), 0)  # This sends nothing. A killed worker stays listed for a while.
    except ProcessLookupError:
        return False
    except PermissionError:  # It is there, and belongs to another user.
        pass
    return True
