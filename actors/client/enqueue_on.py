"""Enqueueing in a caller's transaction, with no client."""

import functools
from collections.abc import Iterable
from typing import Any

from actors.client.options import Headers, check_headers
from actors.store.drivers import callers
from actors.store.drivers.urls import check_schema
from actors.store.jobs.enqueue import enqueue
from actors.tasks.codec import Converter, codec_for
from actors.tasks.prepare import list_calls, prepare
from actors.tasks.task import Call


def enqueue_on(
    connection: Any,
    calls: Iterable[Call[Any]],
    converter: Converter | None = None,
    schema: str | None = None,
    headers: Headers | None = None,
) -> list[int]:
    """Store calls in the transaction of a connection or session, and return their ids.

    It takes a connection of sqlite3, psycopg or psycopg2, SQLAlchemy's `Session` or `Connection`,
    or `django.db.connection`. This blocks. The jobs exist once that transaction commits.
    """
    jobs = prepare(list_calls(calls), codec_for(converter, cached=True), check_headers(headers))
    if not jobs:
        return []
    ids = callers.run(connection, check_schema(schema), functools.partial(enqueue, jobs=jobs))
    return list(map(int, ids))


async def enqueue_on_async(
    connection: Any,
    calls: Iterable[Call[Any]],
    converter: Converter | None = None,
    schema: str | None = None,
    headers: Headers | None = None,
) -> list[int]:
    """Store calls in the transaction of an asyncio connection or session, and return their ids.

    It takes a connection of aiosqlite, asyncpg or async psycopg, or SQLAlchemy's `AsyncSession`
    or `AsyncConnection`. If this is cancelled, nothing was stored.
    """
    jobs = prepare(list_calls(calls), codec_for(converter, cached=True), check_headers(headers))
    if not jobs:
        return []
    work = functools.partial(enqueue, jobs=jobs)
    return list(map(int, await callers.run_async(connection, check_schema(schema), work)))
