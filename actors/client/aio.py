"""The asyncio client. Its methods run on the caller's loop, and its hub in a thread."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from actors.client import client as trio_client
from actors.client.links.aio import AsyncioLink
from actors.client.links.background import HubThread, OpenDriver
from actors.client.links.link import check_style
from actors.client.methods import Methods
from actors.client.options import Headers, check_options
from actors.store.drivers.address import Password, with_password
from actors.store.drivers.urls import open_driver
from actors.tasks.codec import Converter


class Client(Methods):
    """Made by `actors.aio.open_client`. Any number of asyncio tasks may share one."""


def wrap(client: trio_client.Client) -> Client:
    """An open trio client, for asyncio code in any thread. It works while that one is open."""
    return Client(AsyncioLink(client._hub), client._options)


@asynccontextmanager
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
    options = check_options(converter, max_pending, headers, url)
    url = with_password(url, password)
    driver = functools.partial(open_driver, url, schema, create=create)
    async with open_link(driver, create=create) as link:
        yield Client(link, options)


@asynccontextmanager
async def open_link(driver: OpenDriver, *, create: bool) -> AsyncIterator[AsyncioLink]:
    check_style("asyncio")
    thread = HubThread(driver, create=create)
    try:
        yield AsyncioLink(await asyncio.wrap_future(thread.opened))
    finally:
        thread.stop()
        await _wait_out(asyncio.wrap_future(thread.ended))


async def _wait_out(future: asyncio.Future[None]) -> None:
    """Wait for it whatever comes, and only then raise any cancel."""
    try:
        await asyncio.shield(future)
    finally:
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.shield(future)
