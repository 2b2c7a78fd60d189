"""A blocking client's first use, when that is inside the caller's own SQLite transaction.

The client cannot set a new file up then: it would wait for the lock that its caller holds. So the
caller's connection does everything, and makes or upgrades the tables too.
"""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any, TypeVar

from actors.store.drivers.callers import entry, libraries
from actors.store.drivers.callers.adapter import SAVEPOINT
from actors.store.drivers.callers.errors import explained
from actors.store.drivers.callers.work import JoinedWork, Work
from actors.store.schema import migrate
from actors.store.upgrade import upgrade

T = TypeVar("T")


def is_in_transaction_on(connection: Any, path: Path) -> bool:
    with contextlib.suppress(Exception):  # The usual path then meets the error, and explains it.
        adapter = libraries.adapt(connection, None)
        if not adapter.dialect.concurrent and adapter.brackets.end == SAVEPOINT.end:
            [(_, _, callers_path), *_] = adapter.execute(("PRAGMA database_list", {}))
            return os.path.samefile(callers_path, path)
    return False


def run(connection: Any, work: Work[T], *, create: bool) -> T:
    try:
        return entry.run(connection, None, work)
    except migrate.TablesOutdated:
        pass
    except migrate.NoTables:
        if not create:
            raise
    try:
        # The usual brackets need our tables.
        adapter = dataclasses.replace(libraries.adapt(connection, None), brackets=SAVEPOINT)
        JoinedWork(None, upgrade).run(adapter)
    except Exception as error:
        raise explained(error) from None
    return entry.run(connection, None, work)
