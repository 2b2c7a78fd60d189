"""What a framework's integration does on the framework's own connection, with no client.

That connection sees the open transaction, and may be the only way to a test database in memory.
"""

import functools
from collections.abc import Mapping
from typing import Any

from actors.client.filters import job_id, read_before, read_filter
from actors.client.job import make_signal
from actors.client.waiting import not_found
from actors.model import validation
from actors.model.errors import ActorsError
from actors.model.records import JobInfo
from actors.store.drivers import callers
from actors.store.drivers.address import Address as Address
from actors.store.jobs.cancel import cancel
from actors.store.jobs.find import describe
from actors.store.schema import migrate
from actors.store.schema.empty import empty
from actors.store.search.jobs import find
from actors.store.upgrade import upgrade
from actors.store.workflows import signals
from actors.tasks.codec import Converter, codec_for
from actors.tasks.prepare import list_calls as list_calls


def migrate_on(connection: Any, schema: str | None) -> None:
    if (version := callers.read(connection, schema, migrate.read_version)) < migrate.VERSION:
        if version:  # First without the upgrade's locks, which would hold those workers up.
            callers.read(connection, schema, migrate.check_no_older_workers)
        callers.run(connection, schema, upgrade)


def empty_on(connection: Any, schema: str | None) -> None:
    callers.run(connection, schema, empty)


def cancel_on(connection: Any, schema: str | None, id: int) -> bool:
    id = job_id("id", id)
    report = callers.run(connection, schema, functools.partial(cancel, ids=[id]))
    if isinstance(changed := report.get(id, not_found(id)), ActorsError):
        raise changed
    return changed


def signal_on(
    connection: Any,
    schema: str | None,
    converter: Converter | None,
    id: int,
    name: str,
    value: Any,
    unique_key: str | None,
) -> bool:
    one = make_signal(codec_for(converter, cached=True), job_id("id", id), name, value, unique_key)
    [sent] = callers.run(connection, schema, functools.partial(signals.send, signals=[one]))
    if sent is None:
        raise not_found(id)
    return sent


def info_on(connection: Any, schema: str | None, id: int) -> JobInfo:
    ids = [job_id("id", id)]
    if infos := callers.read(connection, schema, lambda tx: describe(tx, ids)):
        return infos[0]
    raise not_found(id)


def find_on(
    connection: Any, schema: str | None, filters: Mapping[str, Any], limit: int, before: int | None
) -> list[JobInfo]:
    match, most = read_filter(filters), validation.integer("limit", limit)
    below = read_before(before)
    return callers.read(connection, schema, lambda tx: find(tx, match, most, below))
