"""Moving everything from one database to another. The operations are in `store/copying`.

1. Check both, and change neither.
2. Mark the source as moved. From then on it takes no writes, so it can be read at leisure.
3. Claim the target, which then takes no writes but the copy's.
4. Copy table after table. Each batch is committed with a note of how far the copy has come.
5. Carry over the highest ids, and open the target.

Each step knows when it has been done, so a copy that was killed is simply run again.
"""

import os
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import trio

from actors.client.links.link import running_library
from actors.model.errors import ActorsError, ConfigError, CopyRefused, StoreError
from actors.store.concurrency import unwrapped_nursery
from actors.store.copying import ids, marks, rows
from actors.store.copying.marks import Mark, Place
from actors.store.copying.tables import JOBS, copied_tables
from actors.store.drivers.callers.home import read_place
from actors.store.drivers.urls import location_of, open_driver, sqlite_path
from actors.store.schema.tables import Table
from actors.store.store import Store, open_store

Url = str | os.PathLike[str]
OnProgress = Callable[[str, int, int | None], object]


class _Database(NamedTuple):
    store: Store
    location: str
    """With no password, and the same from any directory."""


class _Batch(NamedTuple):
    table: Table
    rows: Sequence[Any]
    place: Place


async def copy_database(
    source: Url,
    target: Url,
    *,
    source_schema: str | None = None,
    target_schema: str | None = None,
    on_progress: OnProgress | None = None,
) -> int:
    """Move all that `source` holds to `target`, ids kept, and return the number of jobs.

    The source keeps its data, but takes no writes until `undo_copy`. If this is interrupted, call
    it again. `on_progress(table, rows, total)` follows each batch; only jobs have a known total.
    """
    async with _open(source, source_schema, create=False) as old:
        moved = await old.store.read(marks.check_source, old.location)
        # A mistyped path is not worth a new file.
        if moved and (path := sqlite_path(target)) and not os.path.exists(path):
            _check_destination(old, moved, _locate(target, target_schema))
        async with _open(target, target_schema, create=True) as new:
            mark = await _mark_both(old, new, moved)
            jobs = await old.store.read(rows.count_jobs)
            if not mark.finished:
                mark = await _copy_rows(old.store, new.store, mark, jobs, on_progress)
                highest = await old.store.read(ids.read_highest)
                await old.store.read(marks.check_still_marked, mark.id)
                await new.store.write(marks.finish_target, mark, highest)
            return jobs


async def undo_copy(
    source: Url,
    target: Url | None = None,
    *,
    source_schema: str | None = None,
    target_schema: str | None = None,
) -> bool:
    """Let a source take writes again. False if there was nothing to undo.

    An unfinished `target` is emptied. A finished one is left as it is, so both then have the jobs.
    """
    if target is not None:
        _locate(target, target_schema)  # A URL that is wrong changes nothing.
    async with _open(source, source_schema, create=False) as old:
        moved = await old.store.write(marks.unmark_source)
    if target is None or ((path := sqlite_path(target)) and not os.path.exists(path)):
        return moved is not None
    wanted = Mark(moved.id if moved else "", old.location)
    try:
        async with _open(target, target_schema, create=True) as new:
            return await new.store.write(marks.give_up_target, wanted) or moved is not None
    except StoreError as error:
        raise StoreError(
            f"the source is open again, but the target is as it was: {error}"
        ) from None


@asynccontextmanager
async def _open(url: Url, schema: str | None, *, create: bool) -> AsyncIterator[_Database]:
    if running_library() != "trio":
        raise ConfigError("a copy runs on trio; call it through trio.run, or run `actors copy`")
    async with (
        open_driver(url, schema, create=create) as driver,
        open_store(driver, create=create, for_copy=True) as store,
    ):
        yield _Database(store, _locate(url, schema))


def _locate(url: Url, schema: str | None) -> str:
    path = sqlite_path(url)
    return location_of(url, schema) if path is None else os.path.realpath(os.path.expanduser(path))


def _check_destination(old: _Database, moved: Mark, location: str) -> None:
    """Or two databases could both come to run the jobs."""
    if location != moved.other:
        raise CopyRefused(
            f"{old.location} was already moved to {moved.other}; give that as the target, "
            "or first run `actors copy FROM TO --undo` with it"
        )


async def _are_one(old: Store, new: Store) -> bool:
    if old.driver.dialect.name != new.driver.dialect.name:
        return False
    if old.driver.dialect.concurrent:
        return await old.read(read_place) == await new.read(read_place)
    return os.path.samefile(old.driver.identity, new.driver.identity)


async def _mark_both(old: _Database, new: _Database, moved: Mark | None) -> Mark:
    """Returns the target's mark."""
    if await _are_one(old.store, new.store):
        raise ConfigError(f"the source and the target are both {old.location}")
    wanted = Mark(moved.id if moved else uuid.uuid4().hex, old.location)
    claimed = await new.store.read(marks.check_target, new.location, wanted)
    if not moved:
        await old.store.write(marks.mark_source, old.location, Mark(wanted.id, new.location))
    elif not claimed:
        _check_destination(old, moved, new.location)
    try:
        return await new.store.write(marks.claim_target, new.location, wanted)
    except ActorsError:
        if not moved:  # A copy that could not begin must not leave its source closed.
            await old.store.write(marks.unmark_source)
        raise


async def _copy_rows(
    old: Store, new: Store, mark: Mark, jobs: int, on_progress: OnProgress | None
) -> Mark:
    """The next batch is read while one is written. Returns the target's mark."""
    send, batches = trio.open_memory_channel[_Batch](0)
    async with unwrapped_nursery() as nursery:
        nursery.start_soon(_read_batches, old, mark, send)
        async for table, batch, place in batches:
            await new.write(rows.write_batch, mark, table, batch, place)
            mark = mark._replace(place=place)
            if on_progress:
                total = jobs if table.name == JOBS else None
                on_progress(table.name.removeprefix("actors_"), place.rows, total)
    return mark


async def _read_batches(store: Store, mark: Mark, send: trio.MemorySendChannel[_Batch]) -> None:
    tables = copied_tables()
    first = [table.name for table in tables].index(mark.place.table) if mark.place else 0
    for table in tables[first:]:
        is_begun = mark.place and mark.place.table == table.name
        place = mark.place if mark.place and is_begun else Place(table.name, [], 0)
        while counts := await store.read(rows.plan_batches, table, place.key):
            for count in counts:
                batch = await store.read(rows.read_batch, mark.id, table, place.key, count)
                place = Place(table.name, rows.key_of(table, batch[-1]), place.rows + len(batch))
                await send.send(_Batch(table, batch, place))
    send.close()
