"""The ways in, for blocking code, asyncio and trio.

Those for a client also check that the connection leads to its database. A blocking or asyncio
client passes `in_trio`, which calls an async function in the trio run that has its store.
"""

import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, TypeVar

import trio

from actors.model.errors import StoreError
from actors.store.drivers.bridge import run_on_callers_loop
from actors.store.drivers.callers import libraries
from actors.store.drivers.callers.errors import LOCATION, explained
from actors.store.drivers.callers.home import Home, OtherDatabase, Store
from actors.store.drivers.callers.work import JoinedWork, Work
from actors.store.transaction import Transaction

T = TypeVar("T")

LookUp = Callable[[], Awaitable[None]]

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


def run_for_client(
    store: Store, connection: Any, work: Work[T], in_trio: Callable[[LookUp], object]
) -> T:
    home = Home(store)
    if home.is_known:
        try:
            return run(connection, home.schema, work, home)
        except OtherDatabase:
            if not home.is_postgres:
                raise
    in_trio(home.look_up)  # For the first time, or in case the server has restarted.
    return run(connection, home.schema, work, home)


async def run_async(connection: Any, schema: str | None, work: Work[T]) -> T:
    """In an asyncio task. If this is cancelled, nothing was written."""
    return await _run_in_asyncio(libraries.async_runner(connection), JoinedWork(schema, work))


async def run_for_client_async(
    store: Store, connection: Any, work: Work[T], in_trio: Callable[[LookUp], Awaitable[object]]
) -> T:
    return await _run_checked(store, connection, work, in_trio, _run_in_asyncio)


async def run_in_trio(store: Store, connection: Any, work: Work[T]) -> T:
    """In a trio task, on a connection of the `trio_asyncio.open_loop()` block round it."""
    return await _run_checked(store, connection, work, lambda look_up: look_up(), _run_on_loop)


async def _run_checked(
    store: Store,
    connection: Any,
    work: Work[T],
    in_trio: Callable[[LookUp], Awaitable[object]],
    run_with: Callable[[libraries.Runner[T], JoinedWork[T]], Awaitable[T]],
) -> T:
    home, runner = Home(store), libraries.async_runner(connection)
    if home.is_known:
        try:
            return await run_with(runner, JoinedWork(home.schema, work, home))
        except OtherDatabase:
            if not home.is_postgres:
                raise
    await in_trio(home.look_up)
    return await run_with(runner, JoinedWork(home.schema, work, home))


async def _run_in_asyncio(runner: libraries.Runner[T], joined: JoinedWork[T]) -> T:
    # Imported late, so that a blocking program does not load asyncio.
    from actors.store.drivers.callers.cancelling import all_or_nothing

    return await all_or_nothing(lambda: _explaining(runner, joined), lambda: joined.can_be_undone)


async def _run_on_loop(runner: libraries.Runner[T], joined: JoinedWork[T]) -> T:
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
