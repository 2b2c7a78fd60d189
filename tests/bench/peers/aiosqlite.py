"""Not a queue but a floor: one durable insert through the bridge that actors also crosses."""

import aiosqlite

from actors import trio_asyncio
from tests.bench.probe import LABEL, Stopwatch, check


def enqueue(url, jobs):
    return trio_asyncio.run(_enqueue, url, jobs)


async def _enqueue(url, jobs):
    call = trio_asyncio.aio_as_trio
    connection = await call(_connect)(url)
    try:
        with Stopwatch() as watch:
            for number in range(jobs):
                await call(_insert)(connection, number)
        check("rows stored", connection.total_changes, jobs)
    finally:
        await call(connection.close)()
    return watch.rate(jobs)


async def _connect(url):
    # In autocommit, an insert and its commit are a single hop to the connection's thread.
    connection = await aiosqlite.connect(url, isolation_level=None)
    await connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
        "CREATE TABLE jobs (id INTEGER PRIMARY KEY, number INTEGER, label TEXT)"
    )
    return connection


async def _insert(connection, number):
    await connection.execute("INSERT INTO jobs (number, label) VALUES (?, ?)", (number, LABEL))
