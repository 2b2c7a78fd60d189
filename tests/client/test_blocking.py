"""What is special to the blocking client: first use, threads, forks, signals and exit."""

import gc
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import actors
from tests.support.connections import connect, sql
from tests.support.long import long

PRELUDE = """
import os, signal, sys, threading, warnings
import actors

warnings.filterwarnings("ignore", ".*fork")

@actors.task(name="note")
def note(number: int) -> None: ...

client = actors.blocking.open_client(sys.argv[1])
"""


@actors.task(name="note")
def note(number: int) -> None:
    pass


def run_script(script, url):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def count(url):
    return sql(url, "SELECT count(*) FROM actors_jobs")[0][0]


def test_it_connects_at_first_use_and_again_after_a_failure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with actors.blocking.open_client("data/jobs.db") as client:
        assert (client.location, client.commits) == ("data/jobs.db", 0)
        with pytest.raises(actors.StoreError, match="no directory"):
            client.find()
        (tmp_path / "data").mkdir()
        monkeypatch.chdir("data")
        client.enqueue(note.bind(1))
    assert count(str(tmp_path / "data/jobs.db")) == 1


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_first_use_inside_the_caller_s_transaction(url, ending):
    sql(url, "CREATE TABLE orders (number integer)")
    with actors.blocking.open_client(url) as client, connect(url) as connection:
        connection.execute("INSERT INTO orders VALUES (1)")
        jobs = [client.enqueue(note.bind(n), connection=connection).id for n in range(2)]
        getattr(connection, ending)()
        assert [info.id for info in client.find()] == (jobs[::-1] if ending == "commit" else [])


def test_threads_share_one_client(url):
    with actors.blocking.open_client(url) as client, ThreadPoolExecutor(16) as pool:
        jobs = list(pool.map(lambda number: client.enqueue(note.bind(number)), range(300)))
        stored = {info.id: info.arguments["number"] for info in client.find(limit=1000)}
    assert stored == {job.id: number for number, job in enumerate(jobs)}


def test_an_enqueue_waits_for_a_locked_file(sqlite_url):
    with actors.blocking.open_client(sqlite_url) as client, connect(sqlite_url) as connection:
        client.find()
        connection.execute("BEGIN IMMEDIATE")
        with ThreadPoolExecutor() as pool:
            enqueued = pool.submit(client.enqueue, note.bind(1))
            with pytest.raises(TimeoutError):
                enqueued.result(0.3)
            connection.rollback()
            assert enqueued.result().info().state == "pending"


def test_a_deleted_file_is_noticed(sqlite_url):
    with actors.blocking.open_client(sqlite_url) as client:
        client.enqueue(note.bind(1))
        Path(sqlite_url).unlink()
        with pytest.raises(actors.StoreError, match="deleted"):
            client.enqueue(note.bind(2))


def test_closing_ends_the_waits_of_other_threads(url):
    with ThreadPoolExecutor() as pool:
        with actors.blocking.open_client(url) as client:
            job = client.enqueue(note.bind(1))
            waits = [pool.submit(job.result), pool.submit(list, job.watch())]
            job.info()
        for wait in waits:
            with pytest.raises(actors.StoreError, match="closed"):
                wait.result()


def test_a_job_keeps_its_client_open_and_nothing_else_does(sqlite_url):
    before = set(threading.enumerate())
    job = actors.blocking.open_client(sqlite_url).enqueue(note.bind(1))
    [thread] = [x for x in set(threading.enumerate()) - before if x.name == "actors-client"]
    gc.collect()
    assert job.info().state == "pending"
    del job
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_a_program_exits_without_closing_and_while_a_thread_waits(url):
    script = """
        watch = client.enqueue(note.bind(1)).watch()
        next(watch)
        threading.Thread(target=next, args=[watch], daemon=True).start()
        while not client._link._calls:
            client.find()
    """
    run_script(script, url)
    assert count(url) == 1


def test_an_exit_handler_can_enqueue_and_the_file_is_left_whole(sqlite_url):
    script = """
        import atexit
        client.enqueue(note.bind(1))
        atexit.register(client.enqueue, note.bind(2))
    """
    run_script(script, sqlite_url)
    assert count(sqlite_url) == 2


@pytest.mark.parametrize("forks", [2, long(8)])
def test_forks_while_other_threads_use_the_client(url, forks):
    script = f"""
        def keep_enqueueing():
            while not stop.is_set():
                made.append(client.enqueue(note.bind(0)).info())

        stop, made = threading.Event(), []
        first = client.enqueue(note.bind(0))
        threads = [threading.Thread(target=keep_enqueueing) for _ in range(2)]
        for thread in threads:
            thread.start()
        for number in range({forks}):
            if not (child := os.fork()):
                client.enqueue(note.bind(number))
                assert first.info().state == "pending"
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        for thread in threads:
            thread.join()
        print(len(made))
    """
    assert int(run_script(script, url)) + 1 + forks == count(url)


def test_a_child_outlives_its_parent_s_client(url):
    script = """
        client.enqueue(note.bind(1))
        (started, start), (closed, close) = os.pipe(), os.pipe()
        if not (child := os.fork()):
            os.write(start, b".")
            os.read(closed, 1)
            client.enqueue(note.bind(3))
            os._exit(0)
        os.read(started, 1)
        client.close()
        with actors.blocking.open_client(sys.argv[1]) as other:
            other.enqueue(note.bind(2))
            os.write(close, b".")
            assert os.waitpid(child, 0)[1] == 0
            print(*(info.arguments["number"] for info in other.find()))
    """
    assert run_script(script, url) == "3 2 1\n"


def test_ctrl_c_at_any_moment_leaves_the_client_usable(url):
    script = """
        import random
        warnings.filterwarnings("ignore", "coroutine .* was never awaited")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        jobs = [client.enqueue(note.bind(0))]
        for attempt in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.002))
                while attempt:
                    jobs.append(client.enqueue(note.bind(attempt)))
                jobs[0].result()
            except KeyboardInterrupt:
                jobs.append(client.enqueue(note.bind(0)))
        with actors.blocking.open_client(sys.argv[1]) as other:
            other.enqueue(note.bind(0))
            stored = other.find(limit=100_000)
            assert {job.id for job in jobs} <= {info.id for info in stored}
            assert other.snapshot().counts["pending"] == len(stored)
    """
    run_script(script, url)
