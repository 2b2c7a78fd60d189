"""Telling whether a caller's connection leads to a client's database.

URLs cannot tell, since one database has many. So both sides are asked where they are.
"""

import contextlib
import os
from typing import Any

from actors.model.errors import ConfigError
from actors.store.drivers.driver import Driver
from actors.store.sql.dialects import TABLES_SCHEMA
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

# The instant at which a server started tells it from others, and any role may read it.
POSTGRES_PLACE = f"""{TABLES_SCHEMA}, current_database(),
    CAST(date_part('epoch', pg_postmaster_start_time()) * 1000000 AS bigint)"""


class OtherDatabase(ConfigError):
    pass


class Home:
    """The database of a client."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.schema = driver.dialect.schema
        self.is_postgres = driver.dialect.concurrent
        self.place: tuple[Any, ...] | None = None
        """What `read_place` gave. That changes when the server restarts or fails over."""

    def check_postgres(self, place: tuple[Any, ...]) -> None:
        if place != (known := self.place):
            schema, database, _ = place
            server = " on another server" if known and known[:2] == place[:2] else ""
            raise self._refusal(f"PostgreSQL's database {database}, schema {schema}{server}")

    def check_sqlite(self, path: str) -> None:
        with contextlib.suppress(OSError):
            ours = self._driver.identity  # Empty for a test's own database in memory.
            if not self.is_postgres and (path == ours or os.path.samefile(path, ours)):
                return
        raise self._refusal(path or "a SQLite database in memory")

    def _refusal(self, place: str) -> OtherDatabase:
        return OtherDatabase(
            f"connection= leads to {place}, but this client is on {self._driver.location}. "
            "A job can join only a transaction of its own database: open the client on that one, "
            "or commit first and then call enqueue(call) without connection="
        )


def read_place(tx: Transaction) -> Operation[tuple[Any, ...]]:
    [place] = yield f"SELECT {POSTGRES_PLACE}", {"schema": tx.dialect.schema}
    return tuple(place)
