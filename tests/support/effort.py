"""How much the database does and holds, counted rather than timed."""

import sqlite3
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace
from unittest import mock

import psycopg
import pytest

import actors
from tests.support.waiting import until

# SQLite counts instructions, not rows. The barest scan takes about this many for each row.
_STEPS_PER_ROW = 3
_ROWS_READ = """
    SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables)
         + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)
"""
_OTHER_SESSIONS = """
    SELECT pid FROM pg_stat_activity WHERE datname = current_database()
    AND backend_type = 'client backend' AND pid <> pg_backend_pid()
"""


def _is_postgres(url):
    return url.startswith("postgres")


def _query(url, sql):
    with closing(psycopg.connect(url) if _is_postgres(url) else sqlite3.connect(url)) as conn:
        return conn.execute(sql).fetchall()


def stored_rows(url):
    """The number of rows in each table."""
    names = "SELECT name FROM sqlite_master WHERE type = 'table'"
    if _is_postgres(url):
        names = "SELECT relname FROM pg_stat_user_tables"
    return {
        name: _query(url, f"SELECT count(*) FROM {name}")[0][0] for (name,) in _query(url, names)
    }


async def _rows_read(url):
    if int(_query(url, "SHOW server_version_num")[0][0]) < 150_000:
        pytest.skip("before PostgreSQL 15, statistics arrive at no known time")
    # A session reports its statistics when it ends.
    await until(lambda: not _query(url, _OTHER_SESSIONS))
    return _query(url, _ROWS_READ)[0][0]


@asynccontextmanager
async def metered_client(url):
    """A client, which must be the only one, and a meter whose `.rows` it visited by the end."""
    meter = SimpleNamespace(rows=0)
    connect = sqlite3.connect

    def tick():
        meter.rows += 100

    def metered_connect(*args, **kwargs):
        conn = connect(*args, **kwargs)
        conn.set_progress_handler(tick, 100 * _STEPS_PER_ROW)
        return conn

    before = await _rows_read(url) if _is_postgres(url) else 0
    with mock.patch("sqlite3.connect", metered_connect):
        async with actors.open_client(url) as client:
            yield client, meter
    if _is_postgres(url):
        meter.rows = await _rows_read(url) - before
    assert meter.rows, "the meter saw nothing"
