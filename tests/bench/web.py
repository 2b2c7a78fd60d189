"""Probes for the web page and the history: their cost among many jobs, and to a worker."""

import contextlib
import functools
import importlib
import statistics
import threading
import time
from datetime import timedelta
from unittest import mock

import httpx
import trio
from werkzeug.test import Client

import actors
import actors.web
from actors.cli.demo import past
from actors.store.history.recorder import HistoryRecorder
from actors.store.transaction import STATES
from tests.bench.probe import Stopwatch, check
from tests.web.servers import alone

FEW = 10_000
OPEN_PAGES = "", "jobs", "errors", "tasks", "workers"
REFRESH_SECONDS = 2.0
PAGES = [
    *("/", "/?range=24h", "/?range=90d", "/queues", "/tasks", "/errors", "/limits"),
    *("/schedules", "/workers", "/log", "/queue?name=q1", "/task?name=t1", "/jobs", "/jobs/1"),
    *(f"/jobs?state={state}" for state in ("dead", "completed", "scheduled", "pending", "running")),
    *("/jobs?task=t1", "/jobs?queue=q1&state=dead", "/jobs?key=k1", "/jobs?tag=g1"),
    *("/jobs?error=nowhere", "/jobs?unique_key=nowhere", "/jobs?until=400d", "/jobs?before=5000"),
    *("/jobs?error_group={group}", "/search?q=nowhere", "/search?q=1"),
    *("/do/replay-all?error_group={group}", "/do/purge-all?task=t1"),
]
# No count is stored for a key, so this page goes through the jobs that its action would touch.
COUNTING = ["/do/cancel-all?key=k1"]


def make_task(number):
    async def work(fails: int) -> None:
        if fails:
            raise (KeyError, ValueError)[fails % 2](f"customer {fails}")

    options = {"name": f"t{number}", "queue": f"q{number % 5}", "retry": actors.Retry(attempts=1)}
    return actors.task(**options)(work)


async def fill(url, schema=None):
    """A tenth are dead, a tenth delayed, and a tenth pending. They have 50 tasks and 100 keys."""
    tasks = list(map(make_task, range(50)))

    def calls(numbers, fails=False, **options):
        for n in numbers:
            labels = {"key": f"k{n % 100}", "tags": [f"g{n % 100}"]}
            yield tasks[n % 50].bind(fails * (1 + n // 50)).options(**labels, **options)

    async with actors.open_client(url, schema=schema) as client:
        await client.enqueue_many([*calls(range(FEW // 10), True), *calls(range(FEW * 7 // 10))])
        async with actors.open_worker(client, tasks):
            await client.wait_idle()
        await client.enqueue_many([*calls(range(FEW // 10), delay=1e7), *calls(range(FEW // 10))])
        await past.make_up(client)


def copy_all_jobs(tx, copy):
    """Far quicker than running them. Only their ids differ."""
    for table, id_column in ("jobs", "id"), ("tags", "job_id"), ("deaths", "job_id"):
        listing = "SELECT name FROM pragma_table_info(:table)"
        if tx.dialect.concurrent:
            listing = "SELECT column_name FROM information_schema.columns WHERE table_name = :table"
        names = [x for (x,) in (yield listing, {"table": f"actors_{table}"}) if x != id_column]
        columns = ", ".join(names)
        yield (
            f"""INSERT INTO actors_{table} ({id_column}, {columns})
            SELECT {id_column} + {copy * FEW}, {columns} FROM actors_{table}
            WHERE {id_column} <= {FEW}""",
            {},
        )


def multiply_counts(tx, times):
    yield f"UPDATE actors_counts SET {', '.join(f'{x} = {x} * {times}' for x in STATES)}", {}
    yield f"UPDATE actors_death_counts SET jobs = jobs * {times}", {}


def many_jobs(url, stored):
    """A fixture."""

    async def main():
        await fill(url)
        async with actors.open_client(url) as client:
            for copy in range(1, stored // FEW):
                await client._store.write(copy_all_jobs, copy)
            await client._store.write(multiply_counts, stored // FEW)

    trio.run(main)
    return {}


def worst_read(url, counts=False):
    """The time of each page and call among many jobs, over its time among few: the highest."""
    small = (url, "few") if url.startswith("postgres") else (f"{url}-few", None)
    trio.run(fill, *small)
    many, few = _reads(url, None), _reads(*small)
    ratios = {}
    for name in COUNTING if counts else [x for x in many if x not in COUNTING]:
        rounds = [(_time(many[name]), _time(few[name])) for _ in range(7)]
        among_many, among_few = map(statistics.median, zip(*rounds, strict=True))
        ratios[name] = among_many / among_few
        print(f"{ratios[name]:5.2f} {1000 * among_many:7.1f} ms  {name}")
    return {"value": max(ratios.values())}


def _reads(url, schema):
    client = actors.blocking.open_client(url, schema=schema)
    access = actors.web.Access("bench", payloads=True, actions=True)
    browser = Client(actors.web.wsgi_app(client, authorize=lambda _: access))
    group = client.error_groups(task="t1")[0].id

    def get(path):
        check(f"whether {path} failed", browser.get(path.format(group=group)).status_code >= 400, 0)

    reads = {path: functools.partial(get, path) for path in PAGES + COUNTING}
    history = functools.partial(client.history, timedelta(days=1))
    return reads | {"history": history, "error_groups": client.error_groups}


def _time(read):
    with Stopwatch() as watch:
        read()
    return watch.seconds


def drain(url, of, is_watched, **arguments):
    """Another probe: with the history kept and five pages open, or with neither."""
    module, _, name = of.rpartition(".")
    probe = getattr(importlib.import_module(f"tests.bench.{module}"), name)
    with (
        _open_pages(url)
        if is_watched
        else mock.patch.object(HistoryRecorder, "add", lambda *_: None)
    ):
        return probe(url, **arguments)


@contextlib.contextmanager
def _open_pages(url):
    with actors.blocking.open_client(url) as client:
        client.snapshot()  # It makes the tables.
    with alone(url) as entrance, httpx.Client(trust_env=False) as browser:
        browser.get(entrance)
        addresses = [entrance.partition("?")[0] + page for page in OPEN_PAGES]
        statuses = {browser.get(address).status_code for address in addresses}
        done = threading.Event()

        def refresh():
            while not done.is_set():
                for address in addresses:
                    began = time.monotonic()
                    statuses.add(browser.get(address).status_code)
                    done.wait(REFRESH_SECONDS / len(addresses) - (time.monotonic() - began))

        (refreshing := threading.Thread(target=refresh)).start()
        try:
            yield
        finally:
            done.set()
            refreshing.join()
        check("the pages' statuses", statuses, {200})
