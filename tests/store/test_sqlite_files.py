"""The SQLite files while other code reads, deletes or replaces them, and what we assume of them."""

import contextlib
import math
import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import trio

import actors
from actors.model.errors import StoreLost
from actors.store.drivers.sqlite import connection as sqlite_connection
from actors.store.drivers.sqlite.guard import Guard
from tests.support.connections import sql
from tests.support.processes import Processes, Record, exit_code
from tests.support.waiting import result, until

ENDS = ("", "-wal", "-shm")

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's descriptor locks")


@actors.task
async def note(text: str = "") -> None:
    pass


@pytest.fixture(autouse=True)
def look_before_every_commit(monkeypatch):
    """One that follows another within a moment is refused only after the fact, as in doubt."""
    monkeypatch.setattr("actors.store.drivers.sqlite.guard._FRESH_SECONDS", 0)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return str(tmp_path / "data" / "jobs.db")


def read_files(path):
    for end in ENDS:
        Path(path + end).read_bytes()


def elsewhere(path, script):
    """Whether another process can run the script now, on a plain connection."""
    program = (
        "import sqlite3, sys; connection = sqlite3.connect(sys.argv[1], timeout=0);"
        "connection.executescript(sys.argv[2]); connection.close()"
    )
    done = subprocess.run([sys.executable, "-Ic", program, path, script], capture_output=True)
    assert done.returncode == 0 or b"is locked" in done.stderr, done.stderr
    return done.returncode == 0


def stored(path):
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]
    return sql(path, "SELECT count(*) FROM actors_jobs")[0][0]


class Interrupted(sqlite3.Connection):
    """Runs the next of `after_begin` in the instant after SQLite has taken the write lock."""

    after_begin = ()

    def execute(self, statement):
        cursor = super().execute(statement)
        if statement == "BEGIN IMMEDIATE" and self.after_begin:
            self.after_begin.pop(0)()
        return cursor


@contextlib.contextmanager
def guarded(path):
    guard = Guard(path, create=True)
    connection = sqlite3.connect(guard.uri, uri=True, isolation_level=None, factory=Interrupted)
    connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS t (n)")
    guard.start(connection)
    try:
        yield guard, connection
    finally:
        guard.close(connection)


def insert(number, meanwhile=lambda: None):
    def work(tx):
        yield "INSERT INTO t VALUES (:n)", {"n": number}
        meanwhile()

    return work


def numbers(path):
    return [number for (number,) in sql(path, "SELECT n FROM t")]


@linux_only
async def test_a_visitor_cannot_delete_the_log_after_a_handler_has_read_the_files(path):
    @actors.task(name="read")
    def read() -> None:
        read_files(path)

    async with actors.open_client(path) as client, actors.open_worker(client, [read, note]):
        await result(await client.enqueue(read.bind()))
        assert elsewhere(path, "SELECT * FROM actors_jobs")
        await result(await client.enqueue(note.bind()))
        assert elsewhere(path, "CREATE TABLE seen AS SELECT id FROM actors_jobs")
    assert stored(path) == len(sql(path, "SELECT * FROM seen")) == 2


@linux_only
def test_a_read_of_the_files_in_mid_transaction_lets_no_second_writer_in(path):
    def meanwhile():
        read_files(path)
        assert not elsewhere(path, "INSERT INTO t VALUES (0)")

    with guarded(path) as (guard, connection):
        guard.write(connection, insert(1, meanwhile))
        assert elsewhere(path, "INSERT INTO t VALUES (2)")
    assert numbers(path) == [1, 2]


@linux_only
@pytest.mark.parametrize("times", [1, 3])
def test_a_commit_that_slips_in_as_a_transaction_begins_is_kept(path, times):
    def slip_in():
        read_files(path)
        assert elsewhere(path, "INSERT INTO t VALUES (0)")

    with guarded(path) as (guard, connection):
        connection.after_begin = [slip_in] * times
        guard.write(connection, insert(1))
    assert numbers(path) == [0] * times + [1]


@linux_only
def test_a_write_gets_through_though_the_files_are_read_each_time_it_begins(path):
    def meanwhile():
        assert not elsewhere(path, "INSERT INTO t VALUES (0)")

    with guarded(path) as (guard, connection):
        connection.after_begin = [lambda: read_files(path)] * 100
        guard.write(connection, insert(1, meanwhile))
    assert numbers(path) == [1]


@linux_only
def test_a_read_sees_one_snapshot_though_its_lock_is_dropped(path):
    changes = ["UPDATE t SET n = 2; UPDATE u SET n = 2; PRAGMA wal_checkpoint(TRUNCATE)"]

    def read_both(tx):
        [(first,)] = yield "SELECT n FROM t", {}
        read_files(path)
        if changes:
            assert elsewhere(path, changes.pop())
        [(second,)] = yield "SELECT n FROM u", {}
        return first, second

    with guarded(path) as (guard, connection):
        guard.write(connection, insert(1))
        assert elsewhere(path, "CREATE TABLE u AS SELECT n FROM t; PRAGMA wal_checkpoint")
        assert guard.read(connection, read_both).result == (2, 2)


def write_plainly(path, count):
    with contextlib.closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as connection:
        for _ in range(count):
            actors.enqueue_on(connection, [note.bind("x" * 5000)])


async def write_while_reading_the_files(path, count):
    done = threading.Event()

    def read():
        while not done.is_set():
            os.close(os.open(path + "-shm", os.O_RDONLY))
            os.close(os.open(path, os.O_RDONLY))

    async with actors.open_client(path) as client, trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, read)
        try:
            for _ in range(count):
                await client.enqueue(note.bind("x" * 5000))
        finally:
            done.set()


@linux_only
async def test_writers_lose_nothing_while_the_files_are_read_without_pause(path):
    async with actors.open_client(path):
        with Processes() as processes:
            writers = [write_while_reading_the_files] * 2 + [write_plainly]
            for process in [processes.run(writer, path, 300) for writer in writers]:
                assert await exit_code(process, 90) == 0
    assert stored(path) == 900


async def test_closing_a_client_keeps_the_locks_of_the_process_s_other_connections(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as own:
        async with actors.open_client(path):
            own.execute("BEGIN IMMEDIATE")
        assert not elsewhere(path, "BEGIN IMMEDIATE")
        own.execute("COMMIT")
        assert elsewhere(path, "SELECT * FROM actors_jobs")
        assert os.path.exists(path + "-wal")


@linux_only
async def test_clients_that_come_and_go_leave_no_descriptors(path):
    def descriptors():
        return sum(str(link.resolve()).startswith(path) for link in Path("/proc/self/fd").iterdir())

    counts = []
    async with actors.open_client(path):
        for _ in range(4):
            async with actors.open_client(path) as client:
                await client.enqueue(note.bind())
            counts.append(descriptors())
    assert counts[1] == counts[-1]
    assert descriptors() == 0


def fork_and_die_in_mid_transaction(path, record):
    def meanwhile():
        if os.fork():
            os._exit(0)
        record.note("forked", os.getpid())
        signal.pause()

    with guarded(path) as (guard, connection):
        guard.write(connection, insert(1, meanwhile))


async def test_a_forked_child_does_not_keep_its_dead_parent_s_write_lock(path, tmp_path):
    record = Record(tmp_path / "record")
    with Processes() as processes:
        parent = processes.run(fork_and_die_in_mid_transaction, path, record)
        [child] = await record.wait("forked")
        try:
            assert await exit_code(parent) == 0
            assert elsewhere(path, "INSERT INTO t VALUES (2)")
        finally:
            os.kill(child.value, signal.SIGKILL)
    assert numbers(path) == [2]


def remove(*ends):
    return lambda path: [os.remove(path + end) for end in ends]


def replace_directory(path):
    Path(path).parent.rename(Path(path).parent.with_name("old"))
    Path(path).parent.mkdir()


@pytest.mark.parametrize(
    ("damage", "named", "kept"),
    [
        (remove(*ENDS), "database file", 0),
        (remove(""), "database file", 0),
        (replace_directory, "database file", 0),
        (remove("-wal"), "-wal", 1),
        (remove("-shm"), "-shm", 1),
        (remove("-wal", "-shm"), "-wal", 1),
    ],
)
async def test_a_client_whose_file_is_gone_refuses_every_call(path, damage, named, kept):
    async with actors.open_client(path) as client:
        job = await client.enqueue(note.bind())
        damage(path)
        for call in (lambda: client.enqueue(note.bind()), client.find, job.result):
            with trio.fail_after(20), pytest.raises(StoreLost, match=f"{named}.* deleted"):
                await call()
    async with actors.open_client(path) as client:
        assert len(await client.find()) == kept
    assert stored(path) == kept


async def stop_a_worker_by_deleting(path, caplog, then):
    async with actors.open_client(path) as client, actors.open_worker(client, [note]):
        os.remove(path)
        await until(lambda: "the worker has stopped" in caplog.text)
        await then(client)


@pytest.mark.parametrize("seconds", [0, math.inf])
async def test_a_worker_whose_file_is_gone_ends_its_block(path, caplog, monkeypatch, seconds):
    monkeypatch.setattr("actors.worker.worker._SECONDS_TO_NOTICE_A_LOSS", 0.2)
    with pytest.raises(StoreLost, match="deleted"):
        await stop_a_worker_by_deleting(path, caplog, lambda _: trio.sleep(seconds))


async def test_a_block_that_has_handled_the_loss_is_not_told_again(path, caplog):
    async def enqueue(client):
        with pytest.raises(StoreLost, match="deleted"):
            await client.enqueue(note.bind())

    await stop_a_worker_by_deleting(path, caplog, enqueue)


def replace_log(path):
    os.replace(shutil.copy(f"{path}-wal", f"{path}-copy"), f"{path}-wal")


@pytest.mark.parametrize(
    "damage",
    [os.remove, remove("-wal"), replace_log, lambda path: os.rename(f"{path}-wal", f"{path}-old")],
)
def test_a_commit_into_a_file_that_has_just_gone_is_not_acknowledged(path, damage):
    with guarded(path) as (guard, connection), pytest.raises(StoreLost) as caught:
        guard.write(connection, insert(1, lambda: damage(path)))
    assert caught.value.in_doubt


async def test_a_link_that_points_elsewhere_is_another_database(path, tmp_path):
    link = tmp_path / "current"
    link.symlink_to("data")
    async with actors.open_client(link / "jobs.db") as client:
        await client.enqueue(note.bind())
        link.unlink()
        link.symlink_to(".")
        with pytest.raises(StoreLost):
            await client.enqueue(note.bind())
    assert stored(path) == 1


@pytest.fixture
async def backup(tmp_path):
    async with actors.open_client(tmp_path / "backup.db") as client:
        await client.enqueue_many([note.bind()] * 3)
    return tmp_path / "backup.db"


async def test_closing_leaves_a_restored_file_and_the_one_moved_aside_whole(path, backup):
    restored = backup.read_bytes()
    async with actors.open_client(path) as client:
        await client.enqueue_many([note.bind("x" * 5000)] * 50)
        os.rename(path, path + ".old")
        backup.rename(path)
    assert (stored(path), stored(path + ".old")) == (3, 50)
    assert Path(path).read_bytes() == restored


@linux_only
@pytest.mark.parametrize("earlier_jobs", [1, 1000], ids=["all in the log", "after a checkpoint"])
async def test_a_backup_copied_over_the_file_is_noticed_and_left_whole(path, backup, earlier_jobs):
    async with actors.open_client(path) as first, actors.open_client(path) as second:
        await first.enqueue_many([note.bind("x" * 5000)] * earlier_jobs)
        shutil.copyfile(backup, path)
        for client in (first, second):
            with pytest.raises(StoreLost, match="overwritten"):
                await client.enqueue(note.bind())
    assert Path(path).read_bytes() == backup.read_bytes()
    assert stored(path) == 3


async def test_what_leaves_the_database_whole_is_not_taken_for_a_loss(path):
    async with actors.open_client(path) as client:
        for script in ("VACUUM", "PRAGMA wal_checkpoint", "PRAGMA wal_checkpoint(TRUNCATE)") * 2:
            assert elsewhere(path, script)
            await client.enqueue(note.bind("x" * 5000))
            os.utime(path)
            await client.enqueue(note.bind())
    assert stored(path) == 12


async def test_closing_leaves_the_log_of_a_new_database_at_the_path(path):
    async with contextlib.AsyncExitStack() as stack:
        with guarded(path):
            remove(*ENDS)(path)
            client = await stack.enter_async_context(actors.open_client(path))
        await client.enqueue(note.bind())
    assert stored(path) == 1


@linux_only
async def test_a_restored_file_is_not_opened_with_the_log_of_the_old_one(path, backup, monkeypatch):
    monkeypatch.setattr("actors.store.drivers.sqlite.driver.CALLERS_PATIENCE", 0)
    async with actors.open_client(path) as old:
        await old.enqueue(note.bind())
        backup.rename(path)
        with pytest.raises(actors.StoreError, match="stop that client"):
            async with actors.open_client(path):
                pass
        with pytest.raises(StoreLost, match="replaced"):
            await old.find()
        async with actors.open_client(path) as new:
            await new.enqueue(note.bind())
    assert stored(path) == 4


@linux_only
async def test_a_system_without_descriptor_locks_still_notices_a_lost_file(path, monkeypatch):
    monkeypatch.setattr("actors.store.drivers.sqlite.file_locks._F_OFD_SETLK", 9999)
    async with actors.open_client(path) as client:
        await client.enqueue(note.bind())
        assert len(await client.find()) == 1
        os.remove(path)
        with pytest.raises(StoreLost):
            await client.enqueue(note.bind())


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o640), (0o002, 0o660), (0o077, 0o600)])
async def test_others_cannot_read_the_files(path, umask, mode):
    before = os.umask(umask)
    try:
        async with actors.open_client(path):
            assert {stat.S_IMODE(os.stat(path + end).st_mode) for end in ENDS} == {mode}
    finally:
        os.umask(before)


async def test_a_file_that_exists_keeps_its_mode(path):
    Path(path).touch()
    os.chmod(path, 0o666)
    async with actors.open_client(path):
        assert stat.S_IMODE(os.stat(path).st_mode) == 0o666


async def test_commits_ask_for_a_full_sync(path):
    def settings(tx):
        return (yield "SELECT * FROM pragma_synchronous, pragma_fullfsync", {})

    async with actors.open_client(path) as client:
        assert await client._store.write(settings) == [(2, 1)]


async def test_an_old_sqlite_is_named_before_a_file_is_made(path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(actors.StoreError, match=r"needs 3\.35"):
        async with actors.open_client(path):
            pass
    assert not os.path.exists(path)
    with (
        contextlib.closing(sqlite3.connect(":memory:")) as connection,
        pytest.raises(actors.StoreError, match=r"needs 3\.35"),
    ):
        actors.enqueue_on(connection, [note.bind()])


def test_a_sqlite_without_json_is_named():
    error = sqlite3.OperationalError("no such table: json_each")
    assert "without JSON functions" in str(sqlite_connection.explain(error, "jobs.db"))


@pytest.mark.parametrize("rival_ends", ["COMMIT", "SELECT 1"])
async def test_a_transaction_that_began_by_reading_is_told_the_way_out(path, rival_ends):
    async with actors.open_client(path):
        pass
    with (
        contextlib.closing(sqlite3.connect(path, isolation_level=None)) as own,
        contextlib.closing(sqlite3.connect(path, isolation_level=None)) as rival,
    ):
        own.executescript("BEGIN; SELECT * FROM actors_meta")
        rival.executescript(f"BEGIN; CREATE TABLE t (n); {rival_ends}")
        with pytest.raises(actors.StoreError, match=r'by reading.*"transaction_mode": "IMMEDIATE"'):
            actors.enqueue_on(own, [note.bind()])
