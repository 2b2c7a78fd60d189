"""Behaviour of our dependencies that the code works round, or relies on.

When one of these fails after an upgrade, the matching workaround needs another look.
"""

import asyncio
import sqlite3
import subprocess
import sys
import threading
from dataclasses import dataclass

import aiosqlite
import asyncpg
import cattrs
import pytest
import trio

from actors import trio_asyncio
from tests.support.connections import connect, sql


def test_cattrs_coerces_by_default():
    @dataclass
    class Base:
        a: int

    @dataclass
    class Derived(Base):
        b: int

    converter = cattrs.Converter()
    pairs = [("abc", list[str]), (3.7, int), (None, str), ("false", bool)]
    assert [converter.structure(*pair) for pair in pairs] == [list("abc"), 3, "None", True]
    assert converter.unstructure(Derived(1, 2), Base) == {"a": 1}


def test_importing_trio_asyncio_patches_asyncio():
    program = """
import asyncio
before = asyncio.get_event_loop_policy
from actors import trio_asyncio
print(asyncio.get_event_loop_policy is before)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


async def test_the_loop_of_trio_asyncio_wraps_errors_in_groups():
    with pytest.raises(ExceptionGroup):
        async with trio_asyncio.open_loop():
            raise KeyError


async def test_a_cancelled_aiosqlite_call_runs_on_and_commits(sqlite_url):
    entered, release = threading.Event(), threading.Event()

    async def insert():
        async with aiosqlite.connect(sqlite_url, isolation_level=None) as connection:
            await connection.create_function("slow", 0, lambda: entered.set() or release.wait(30))
            call = asyncio.ensure_future(connection.execute("INSERT INTO t VALUES (slow())"))
            await asyncio.to_thread(entered.wait, 30)
            call.cancel()
            await asyncio.wait([call])
            release.set()
        return call.cancelled()

    sql(sqlite_url, "CREATE TABLE t (n)")
    async with trio_asyncio.open_loop():
        assert await trio_asyncio.aio_as_trio(insert)()
    assert sql(sqlite_url, "SELECT n FROM t") == [(1,)]


async def test_the_queue_of_aiosqlite_runs_any_function_in_its_thread():
    def look():
        seen.append((threading.current_thread(), type(connection._conn)))

    async def hop():
        async with connection:
            connection._tx.put_nowait((None, look))
            await connection.commit()

    seen, connection = [], aiosqlite.connect(":memory:")
    async with trio_asyncio.open_loop():
        await trio_asyncio.aio_as_trio(hop)()
    [(thread, kind)] = seen
    assert kind is sqlite3.Connection
    assert thread is not threading.current_thread() and not thread.daemon


def test_sqlite_reuses_ids_without_autoincrement():
    with connect(":memory:") as connection:
        for keyword, second_id in (("", 1), ("AUTOINCREMENT", 2)):
            connection.executescript(f"""
                DROP TABLE IF EXISTS t; CREATE TABLE t (id INTEGER PRIMARY KEY {keyword});
                INSERT INTO t DEFAULT VALUES; DELETE FROM t; INSERT INTO t DEFAULT VALUES""")
            assert connection.execute("SELECT id FROM t").fetchall() == [(second_id,)]


def test_json_each_keeps_integers_only_below_two_to_the_63():
    with connect(":memory:") as connection:
        rows = connection.execute("SELECT value FROM json_each(?)", [str([2**63 - 1, 2**63])])
        assert [type(value) for (value,) in rows] == [int, float]


def test_data_version_sees_only_the_commits_of_other_connections(sqlite_url):
    with connect(sqlite_url) as connection:
        before = connection.execute("PRAGMA data_version").fetchall()
        connection.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (1)")
        assert connection.execute("PRAGMA data_version").fetchall() == before
        sql(sqlite_url, "INSERT INTO t VALUES (2)")
        assert connection.execute("PRAGMA data_version").fetchall() != before


@pytest.mark.parametrize(
    ("kind", "value"), [("text", "\0"), ("text", "\ud800"), ("jsonb", "NaN")], ids=ascii
)
async def test_postgres_refuses_some_text(cluster, kind, value):
    async def send():
        connection = await asyncpg.connect(cluster.url)
        try:
            with pytest.raises(asyncpg.DataError):
                await connection.fetchval(f"SELECT $1::{kind}", value)
        finally:
            await connection.close()

    async with trio_asyncio.open_loop():
        await trio_asyncio.aio_as_trio(send)()


async def test_autojump_takes_a_wait_for_a_thread_for_idleness(autojump_clock):
    release = threading.Event()
    with trio.move_on_after(3600) as scope:
        await trio.to_thread.run_sync(release.wait, abandon_on_cancel=True)
    release.set()
    assert scope.cancelled_caught
