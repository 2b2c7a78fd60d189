"""The ways in, for blocking code, asyncio and trio.

Given a client's `Home`, they also check that the connection leads to its database.
"""

import time
from typing import Any, NoReturn, TypeVar

import trio

from actors.model.errors import StoreError
from actors.store.drivers.bridge import run_on_callers_loop
from actors.store.drivers.callers import libraries
from actors.store.drivers.callers.errors import LOCATION, explained
from actors.store.drivers.callers.home import Home
from actors.store.drivers.callers.work import JoinedWork, Work
from actors.store.transaction import Transaction

T = TypeVar("T")

_LONGEST_WAIT = 120.0


def run(connection: Any, schema: str | None, work: Work[T], home: Home | None = None) -> T:
    try:
        return JoinedWork(schema, work, home).run(libraries.adapt(connection, schema))
    except Exception as error:
        _raise_explained(error)


def read(connection: Any, schema: str | None, work: Work[T]) -> T:
    """Run an operation that only reads. It takes no lock, and sees the caller's own writes."""
    try:
        adapter = libraries.adapt(connection, schema)
        tx = Transaction(adapter.dialect, time.time(), of_caller=True)
        return tx.run(work(tx), adapter.execute)
    except Exception as error:
        _raise_explained(error)


async def run_async(
    connection: Any, schema: str | None, work: Work[T], home: Home | None = None
) -> T:
    """In an asyncio task. If this is cancelled, nothing was written."""
    # Imported late, so that a blocking program does not load asyncio.
    from actors.store.drivers.callers.cancelling import all_or_nothing

    runner, joined = libraries.async_runner(connection), JoinedWork(schema, work, home)
    return await all_or_nothing(lambda: _explaining(runner, joined), lambda: joined.can_be_undone)


async def run_in_trio(connection: Any, schema: str | None, work: Work[T], home: Home) -> T:
    """In a trio task, on a connection of the `trio_asyncio.open_loop()` block round it."""
    runner, joined = libraries.async_runner(connection), JoinedWork(schema, work, home)
    await trio.lowlevel.checkpoint_if_cancelled()
    with trio.CancelScope(shield=True, deadline=trio.current_time() + _LONGEST_WAIT):
        return await run_on_callers_loop(lambda: _explaining(runner, joined))
    raise StoreError(f"{LOCATION}: the database did not answer in time")


async def _explaining(runner: libraries.Runner[T], joined: JoinedWork[T]) -> T:
    try:
        return await runner(joined)
    except Exception as error:
        _raise_explained(error)


def _raise_explained(error: Exception) -> NoReturn:
    if (ours := explained(error)) is error:
        raise error
    raise ours from error
