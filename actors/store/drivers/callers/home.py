"""Telling whether a caller's connection leads to a client's database.

URLs cannot tell, since one database has many. So both sides are asked where they are.
"""

import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

from actors.model.errors import ConfigError
from actors.store.drivers.driver import Driver
from actors.store.sql.dialects import TABLES_SCHEMA
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

T = TypeVar("T")

# The instant at which a server started tells it from others, and any role may read it.
POSTGRES_PLACE = f"""{TABLES_SCHEMA}, current_database(),
    CAST(date_part('epoch', pg_postmaster_start_time()) * 1000000 AS bigint)"""


class Store(Protocol):
    """As much of a client's store as it takes to find out where that is."""

    @property
    def driver(self) -> Driver: ...

    def read(self, operation: Callable[[Transaction], Operation[T]], /) -> Awaitable[T]: ...


_places: WeakKeyDictionary[Store, tuple[Any, ...]] = WeakKeyDictionary()


class OtherDatabase(ConfigError):
    pass


class Home:
    """The database of a client."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.schema = store.driver.dialect.schema
        self.is_postgres = store.driver.dialect.concurrent

    @property
    def is_known(self) -> bool:
        return not self.is_postgres or self._store in _places

    async def look_up(self) -> None:
        """Ask where the client is. The answer changes when its server restarts or fails over."""
        _places[self._store] = await self._store.read(read_place)

    def check_postgres(self, place: tuple[Any, ...]) -> None:
        known = _places.get(self._store)
        if place != known:
            schema, database, _ = place
            server = " on another server" if known and known[:2] == place[:2] else ""
            raise self._refusal(f"PostgreSQL's database {database}, schema {schema}{server}")

    def check_sqlite(self, path: str) -> None:
        with contextlib.suppress(OSError):
            ours = self._store.driver.identity  # Empty for a test's own database in memory.
            if not self.is_postgres and (path == ours or os.path.samefile(path, ours)):
                return
        raise self._refusal(path or "a SQLite database in memory")

    def _refusal(self, place: str) -> OtherDatabase:
        return OtherDatabase(
            f"connection= leads to {place}, but this client is on {self._store.driver.location}. "
            "A job can join only a transaction of its own database: open the client on that one, "
            "or commit first and then call enqueue(call) without connection="
        )


def read_place(tx: Transaction) -> Operation[tuple[Any, ...]]:
    [place] = yield f"SELECT {POSTGRES_PLACE}", {"schema": tx.dialect.schema}
    return tuple(place)
