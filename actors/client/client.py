"""The trio client. What it can do is in `methods.py`."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from actors.client.links.hub import Hub
from actors.client.links.link import Link, check_style
from actors.client.methods import Methods
from actors.client.options import Headers, Options, check_options
from actors.store.drivers import callers
from actors.store.drivers.address import Password, with_password
from actors.store.drivers.callers.home import Home
from actors.store.drivers.callers.work import Work
from actors.store.drivers.forking import plain_children
from actors.store.drivers.urls import open_driver
from actors.store.sql.operation import Operation
from actors.store.store import Store, open_store
from actors.tasks.codec import Converter

T = TypeVar("T")


class Client(Methods):
    """Made by `open_client`. Any number of trio tasks may share one."""

    def __init__(self, store: Store, options: Options, hub: Hub | None = None) -> None:
        self._store = store
        self._hub = hub or Hub(store)
        super().__init__(_TrioLink(self._hub), options)


class _TrioLink(Link):
    def __init__(self, hub: Hub) -> None:
        self.location = hub.store.driver.location
        self._hub = hub

    @property
    def commits(self) -> int:
        return self._hub.store.driver.commits

    def run(self, function: Callable[[Hub], Awaitable[T]]) -> Awaitable[T]:
        check_style("trio")
        return function(self._hub)

    def write_joined(
        self,
        operation: Callable[..., Operation[list[T]]],
        items: Sequence[Any],
        size: int,
        *args: Any,
    ) -> Awaitable[list[T]]:
        """With no detour through `run`, since every enqueue comes this way."""
        check_style("trio")
        return self._hub.store.write_joined(operation, items, size, *args)

    def home(self) -> Home:
        check_style("trio")
        return self._hub.home

    async def join(self, connection: Any, work: Work[T], home: Home) -> T:
        return await callers.run_in_trio(connection, home.schema, work, home)

    async def checkpoint(self) -> None:
        check_style("trio")
        await trio.lowlevel.checkpoint()

    async def checkpoint_if_cancelled(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()


@asynccontextmanager
@enable_ki_protection
async def run_client(client: Client) -> AsyncIterator[Client]:
    async with client._hub.serving():
        with plain_children():  # Every worker runs inside its client's block.
            yield client


@asynccontextmanager
@enable_ki_protection
async def open_client(
    url: str | os.PathLike[str],
    *,
    converter: Converter | None = None,
    max_pending: Mapping[str, int] | None = None,
    schema: str | None = None,
    create: bool = True,
    headers: Headers | None = None,
    password: Password | None = None,
) -> AsyncIterator[Client]:
    """Open a SQLite file or a PostgreSQL database, and create or migrate its tables."""
    check_style("trio")
    options = check_options(converter, max_pending, headers, url)
    url = with_password(url, password)
    async with (
        open_driver(url, schema, create=create) as driver,
        open_store(driver, create=create) as store,
        run_client(Client(store, options)) as client,
    ):
        yield client
