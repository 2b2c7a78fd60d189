"""What one attempt must not leave to the next: its locals, and Django's connections."""

import gc
import subprocess
import sys
import weakref

import pytest
import trio

import actors
from actors.testing import open_test_client
from tests.support.stage import ONCE


class Buffer:
    pass


def fail_plainly():
    raise ValueError


def fail_holding_the_error():
    error = ValueError()
    raise error


def fail_with_a_cause():
    try:
        fail_holding_the_error()
    except ValueError as error:
        raise ExceptionGroup("", [error]) from error


async def through(job, call_next):
    await call_next()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("fail", [fail_plainly, fail_holding_the_error, fail_with_a_cause])
@pytest.mark.parametrize("way", ["bare", "timeout", "middleware"])
@pytest.mark.parametrize("in_thread", [False, True], ids=["async", "def"])
async def test_a_failed_attempt_s_locals_are_freed(no_collector, in_thread, way, fail):
    def plain() -> None:
        alive.add(buffer := Buffer())  # noqa: F841
        fail()

    async def in_trio() -> None:
        await trio.sleep(0)
        plain()

    alive = weakref.WeakSet()
    timeout, middleware = 60 if way == "timeout" else None, [through] * (way == "middleware")
    task = actors.task(plain if in_thread else in_trio, name="task", retry=ONCE, timeout=timeout)
    async with (
        open_test_client() as client,
        actors.open_worker(client, [task], middleware=middleware),
    ):
        job = await client.enqueue(task.bind())
        await client.wait_idle()
        assert (await job.info()).state == "dead"
        assert not alive


async def test_a_timed_out_attempt_s_locals_are_freed(no_collector, autojump_clock, virtual):
    @actors.task(retry=ONCE, timeout=1)
    async def hang() -> None:
        alive.add(buffer := Buffer())  # noqa: F841
        await trio.sleep_forever()

    alive = weakref.WeakSet()
    async with actors.open_worker(virtual, [hang]):
        await virtual.enqueue(hang.bind())
        await virtual.wait_idle()
        assert trio.current_time() >= 1
        assert not alive


DJANGO = """
import sys
import django, psycopg, trio, actors
from actors.testing import open_test_client
from django.conf import settings
from django.db import connection

url = sys.argv[1]
parts = psycopg.conninfo.conninfo_to_dict(url)
settings.configure(DEBUG=True, DATABASES={"default": {
    "ENGINE": "django.db.backends.postgresql", "NAME": parts.pop("dbname"), "OPTIONS": parts,
    "CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True,
}})
django.setup()

@actors.task(retry=actors.Retry(attempts=1))
def backend() -> int:
    assert not connection.queries
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return cursor.fetchone()[0]

async def main():
    async with open_test_client() as client, actors.open_worker(client, [backend]):
        async def run(timeout):
            return await (await client.enqueue(backend.bind().options(timeout=timeout))).result()

        with psycopg.connect(url, autocommit=True) as admin:
            for timeout in [None, 60, None, 60]:
                assert len({await run(timeout) for _ in range(10)}) < 10, "none was kept"
                admin.execute('''SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
                    WHERE datname = current_database() AND pid <> pg_backend_pid()''')

trio.run(main)
"""


def test_django_replaces_a_connection_that_the_server_dropped(postgres_url):
    pytest.importorskip("django")
    # In a process of its own, since Django's settings cannot be undone.
    command = [sys.executable, "-c", DJANGO, postgres_url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
