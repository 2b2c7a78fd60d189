"""`copy_database`, `undo_copy` and `actors copy`."""

import itertools
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

import pytest
import trio
from click.testing import CliRunner

import actors
from actors import cli
from actors.store.copying import marks, rows
from actors.store.copying.tables import LEFT_OUT, copied_tables
from actors.store.store import Store
from tests.operating.population import double, fingerprints, finish, flow, populate
from tests.support.connections import connect, is_postgres, sql

MOVED = "moved to .* by `actors copy`.*--undo"
UNFINISHED = "unfinished copy of .* run the same `actors copy` again"


class Killed(Exception):
    pass


def kill(*_):
    raise Killed


@pytest.fixture
def target(url, tmp_path, cluster):
    """A new database of the other kind."""
    return str(tmp_path / "new.db") if is_postgres(url) else cluster.create_database()


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(rows, "_MOST_ROWS", 3)


async def opens(url, **options):
    async with actors.open_client(url, **options) as client:
        return await client.snapshot()


async def fill(url, jobs=10):
    async with actors.open_client(url) as client:
        await client.enqueue_many(map(double.bind, range(jobs)))


async def test_jobs_in_every_state_go_round_both_databases_and_finish(
    sqlite_url, postgres_url, tmp_path, monkeypatch
):
    monkeypatch.setattr(rows, "_MOST_ROWS", 32)
    counts = await populate(sqlite_url, 1)
    expected = fingerprints(sqlite_url)
    stops = [(sqlite_url, None), (postgres_url, "one"), (postgres_url, "two")]
    stops += [(str(tmp_path / name), None) for name in ("back.db", "again.db")]
    for (source, old), (target, new) in itertools.pairwise(stops):
        assert (
            await actors.copy_database(source, target, source_schema=old, target_schema=new) == 100
        )
        assert fingerprints(target, new) == expected
        assert (await opens(target, schema=new)).counts == counts
    assert sql(target, "SELECT DISTINCT writer FROM actors_counts") == [(0,)]
    assert await actors.undo_copy(postgres_url, source_schema="two")
    async with trio.open_nursery() as nursery:
        for url, schema in stops[2::2]:
            nursery.start_soon(partial(finish, url, 1, schema, lease=2))


async def test_every_table_and_column_is_copied_or_left_out_on_purpose(url, target):
    await opens(url)
    on_sqlite = """
        SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
        WHERE t.type = 'table' AND t.name NOT GLOB 'sqlite_*'"""
    on_postgres = """
        SELECT table_name, column_name FROM information_schema.columns
        WHERE table_schema = 'public' AND table_name IN (SELECT tablename FROM pg_tables)"""
    columns = sql(url, on_postgres if is_postgres(url) else on_sqlite)
    copied = {(table.name, column) for table in copied_tables() for column in table.types}
    assert {each for each in columns if each[0] not in LEFT_OUT} == copied
    assert LEFT_OUT.keys() <= {table for table, _ in columns}
    # These are the only two of a table that is left out to matter, and other tests follow them.
    assert {column for table, column in columns if table == "actors_meta"} == {"version", "last_id"}

    for table in copied_tables():
        values = [
            {
                "bigint": f"{n}",
                "double precision": f"{n}.1234567890123457e-7",
                "text": f"'é{n}\\\"'",
            }[kind]
            for n, kind in enumerate(table.types.values(), 1)
        ]
        sql(url, f"INSERT INTO {table.name} VALUES ({', '.join(values)})")
    await actors.copy_database(url, target)
    assert fingerprints(target) == fingerprints(url)
    assert {count for count, _ in fingerprints(target).values()} == {1}


async def test_no_id_is_given_out_again(client, url, target):
    async with actors.open_worker(client, [double]) as worker:
        pass
    kept, gone = await client.enqueue_many([flow.bind(), flow.bind()])
    await gone.signal("go")
    [(signal_id,)] = sql(url, "SELECT id FROM actors_signals")
    assert await gone.cancel() and await gone.purge()
    await actors.copy_database(url, target)
    async with actors.open_client(target) as new, actors.open_worker(new, [double]) as successor:
        assert successor.id > worker.id
        assert (await new.enqueue(flow.bind())).id > gone.id
        await new.job(kept.id).signal("go")
    assert sql(target, "SELECT id FROM actors_signals") > [(signal_id,)]


async def test_a_moved_source_is_read_only_for_everyone_until_it_is_undone(client, url, target):
    job = await client.enqueue(flow.bind())
    await actors.copy_database(url, target)

    async def start_a_worker():
        async with actors.open_worker(client, [double]):
            pass

    def on_a_connection():
        with connect(url) as connection:
            actors.enqueue_on(connection, [double.bind(1)])
            connection.commit()

    with actors.blocking.open_client(url) as blocking:
        writes = [
            partial(client.enqueue, double.bind(1)),
            partial(job.signal, "go"),
            start_a_worker,
            partial(trio.to_thread.run_sync, on_a_connection),
            partial(trio.to_thread.run_sync, blocking.enqueue, double.bind(1)),
            job.cancel,
        ]
        for write in writes:
            with pytest.raises(actors.StoreError, match=MOVED):
                await write()
        assert (await job.info()).state == "pending"
        assert (await opens(url)).counts["pending"] == 1

        assert await actors.undo_copy(url, target)
        assert not await actors.undo_copy(url, target)
        for write in writes:
            await write()
    assert (await opens(target)).counts["pending"] == 1, "a finished target is left alone"


async def test_a_transaction_that_is_open_as_the_copy_begins_is_waited_for(client, url, target):
    with connect(url) as connection:
        [job_id] = actors.enqueue_on(connection, [double.bind(1)])
        async with trio.open_nursery() as nursery:
            nursery.start_soon(actors.copy_database, url, target)
            await trio.sleep(0.5)
            connection.commit()
    assert sql(target, "SELECT id FROM actors_jobs") == [(job_id,)]


async def test_a_copy_that_is_refused_changes_neither_database(client, url, target):
    async with actors.open_worker(client, [double]) as worker:
        with pytest.raises(actors.CopyRefused, match=f"live workers.*actors drain {worker.id}"):
            await actors.copy_database(url, target)
    alias = f"{url}?application_name=x" if is_postgres(url) else f"sqlite:///{url}"
    with pytest.raises(actors.ConfigError, match="are both"):
        await actors.copy_database(url, alias)
    async with actors.open_client(target) as other:
        async with actors.open_worker(other, [double]):
            with pytest.raises(actors.CopyRefused, match="live workers"):
                await actors.copy_database(url, target)
        await other.enqueue(double.bind(1))
        with pytest.raises(actors.CopyRefused, match="jobs of its own"):
            await actors.copy_database(url, target)
        await other.enqueue(double.bind(2))
    await client.enqueue(double.bind(3))


async def test_a_job_that_reaches_the_target_at_the_last_moment_is_kept(url, target, monkeypatch):
    write = Store.write

    async def enqueue_first(store, operation, *args):
        if operation is marks.claim_target:
            await fill(target, 1)
        return await write(store, operation, *args)

    await fill(url)
    monkeypatch.setattr(Store, "write", enqueue_first)
    with pytest.raises(actors.CopyRefused, match="jobs of its own"):
        await actors.copy_database(url, target)
    for each, jobs in ((url, 11), (target, 2)):
        await fill(each, 1)
        assert (await opens(each)).counts["pending"] == jobs


async def test_a_copy_goes_on_from_any_commit(url, target, small_batches, monkeypatch):
    async with actors.open_client(url) as client:
        first = await client.enqueue(double.bind(0))
        await client.enqueue_many([double.bind(1).options(depends_on=[first])] * 4)
    write, commits = Store.write, []

    async def write_and_die(store, operation, *args):
        result = await write(store, operation, *args)
        # Each run makes its claim again, so only the first of those is a new place to die.
        if operation is marks.claim_target and operation in commits:
            return result
        commits.append(operation)
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", write_and_die)
        while marks.finish_target not in commits:
            with pytest.raises(Killed):
                await actors.copy_database(url, target)
    assert commits.count(rows.write_batch) >= 5
    assert await actors.copy_database(url, target) == 5
    assert fingerprints(target) == fingerprints(url)


async def test_an_unfinished_target_is_for_its_own_copy_alone(url, target, tmp_path, small_batches):
    stranger, elsewhere = str(tmp_path / "stranger.db"), str(tmp_path / "elsewhere.db")
    await fill(url)
    await fill(stranger)
    async with actors.open_client(target) as early:
        with pytest.raises(Killed):
            await actors.copy_database(url, target, on_progress=kill)
        with pytest.raises(actors.StoreError, match=UNFINISHED):
            await early.enqueue(double.bind(1))
    with pytest.raises(actors.StoreError, match=UNFINISHED):
        await opens(target)
    with pytest.raises(actors.StoreError, match=UNFINISHED):
        await actors.copy_database(target, elsewhere)
    with pytest.raises(actors.CopyRefused, match=UNFINISHED):
        await actors.copy_database(stranger, target)
    with pytest.raises(actors.CopyRefused, match="already moved to"):
        await actors.copy_database(url, elsewhere)
    assert not await actors.undo_copy(stranger, target)
    assert not os.path.exists(elsewhere)

    assert await actors.undo_copy(url, target)
    assert not any((await opens(target)).counts.values())


async def test_a_copy_starts_over_if_its_source_was_reopened(url, target, small_batches):
    def undo(*_):
        with ThreadPoolExecutor() as thread:
            thread.submit(trio.run, actors.undo_copy, url).result()

    await fill(url)
    with pytest.raises(actors.CopyRefused, match="undone"):
        await actors.copy_database(url, target, on_progress=undo)
    async with actors.open_client(url) as client:
        await client.job(1).cancel()
    assert await actors.copy_database(url, target) == 10
    assert fingerprints(target) == fingerprints(url)


async def test_two_runs_of_one_copy_store_nothing_twice(url, target, small_batches):
    def overtake(*_):
        with ThreadPoolExecutor() as thread:
            thread.submit(trio.run, actors.copy_database, url, target).result()

    await fill(url)
    with pytest.raises(actors.CopyRefused, match="another `actors copy`"):
        await actors.copy_database(url, target, on_progress=overtake)
    assert fingerprints(target) == fingerprints(url)


async def test_memory_does_not_grow_with_large_jobs(url, target, monkeypatch):
    size = 200_000
    monkeypatch.setattr(rows, "_MOST_BYTES", size // 2)
    await fill(url, 50)
    sql(url, f"UPDATE actors_jobs SET arguments = '{'x' * size}'")
    await opens(target)
    tracemalloc.start()
    try:
        await actors.copy_database(url, target)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * size
    assert fingerprints(target) == fingerprints(url)


def test_the_command_shows_progress_and_no_password(sqlite_url, postgres_url, tmp_path):
    def run(*arguments, code=0):
        done = CliRunner().invoke(cli.main, arguments, env={"ACTORS_SCHEMA": "it's {a} :b"})
        assert done.exit_code == code, done.output
        assert password not in done.output
        return done.output

    server, password = postgres_url, urlsplit(postgres_url).password
    odd = str(tmp_path / "it's {a} :b $$ FROM actors_jobs.db")
    trio.run(fill, sqlite_url)
    assert "Name the database" in run("copy", sqlite_url, code=2)
    run("copy", str(tmp_path / "missing.db"), server, code=3)
    assert "Copied 10 of 10 jobs...\nMoved 10 jobs." in run("copy", sqlite_url, server)
    assert "schema it's {a}" in run("cancel", "1", "--db", sqlite_url, code=3)
    assert "Moved 10 jobs." in run("copy", server, odd)
    assert f"moved to {odd} by" in run("cancel", "1", "--db", server, code=3)
    assert "jobs of its own" in run("copy", odd, sqlite_url, code=1)
    assert "takes jobs and workers again" in run("copy", sqlite_url, server, "--undo")
    assert "no copy to undo" in run("copy", sqlite_url, "--undo")
