"""What a framework's integration does on the framework's own connection, with no client.

That connection sees the open transaction, and may be the only way to a test database in memory.
"""

from collections.abc import Mapping
from typing import Any

from actors.client.filters import job_id, read_before, read_filter
from actors.client.results import not_found
from actors.model import validation
from actors.model.records import JobInfo
from actors.store.drivers import callers
from actors.store.jobs import find
from actors.store.schema import migrate
from actors.store.schema.empty import empty
from actors.store.upgrade import upgrade


def migrate_on(connection: Any, schema: str | None) -> None:
    if (version := callers.read(connection, schema, migrate.read_version)) < migrate.VERSION:
        if version:  # First without the upgrade's locks, which would hold those workers up.
            callers.read(connection, schema, migrate.check_no_older_workers)
        callers.run(connection, schema, upgrade)


def empty_on(connection: Any, schema: str | None) -> None:
    callers.run(connection, schema, empty)


def info_on(connection: Any, schema: str | None, id: int) -> JobInfo:
    ids = [job_id("id", id)]
    if infos := callers.read(connection, schema, lambda tx: find.describe(tx, ids)):
        return infos[0]
    raise not_found(id)


def find_on(
    connection: Any, schema: str | None, filters: Mapping[str, Any], limit: int, before: int | None
) -> list[JobInfo]:
    match, most = read_filter(filters), validation.integer("limit", limit)
    below = read_before(before)
    return callers.read(connection, schema, lambda tx: find.find(tx, match, most, below))
