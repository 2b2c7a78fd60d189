"""DBOS on either database, with plain functions."""

import contextlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import sqlalchemy
from dbos import DBOS, DBOSClient

from tests.bench.probe import LABEL, STEPS, Stopwatch, Tally, check, wait_until


def workflows(url, jobs, slots):
    begun, done = threading.Event(), threading.Event()
    steps_run, ended = Tally(1, begun.set), Tally(jobs, done.set)

    @DBOS.step()
    def step(number):
        steps_run.tick()
        return number

    @DBOS.workflow(name="flow")
    def flow():
        for number in range(STEPS):
            step(number)
        ended.tick()

    url, schema = (url, "dbos") if "://" in url else (_in_wal_mode(url), "main")
    settings = {"name": "bench", "application_version": "1", "log_level": "ERROR"}
    DBOS(config={"system_database_url": url, **settings})
    DBOS.launch()
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    _fill(url, engine, jobs)

    def count(rows):
        with engine.connect() as connection:
            return connection.exec_driver_sql(f"SELECT count(*) FROM {schema}.{rows}").scalar()

    DBOS.register_queue("bench", worker_concurrency=slots, polling_interval_sec=0.01)
    begun.wait()  # It takes a while to notice a new queue, which is not timed.
    with Stopwatch() as watch:
        done.wait()
        wait_until(lambda: count("workflow_status WHERE status = 'SUCCESS'") == jobs)
    check("steps run", steps_run.count, jobs * STEPS)
    check("steps stored", count("operation_outputs"), jobs * STEPS)
    DBOS.destroy()
    return watch.rate(jobs)


def streams(url, streams, jobs):
    """A step writes each stream, which stores less than a workflow's own writes would."""
    items = jobs // streams

    @DBOS.step()
    def speak():
        for _ in range(items):
            DBOS.write_stream("tokens", LABEL)

    @DBOS.workflow(name="talk")
    def talk():
        speak()
        DBOS.close_stream("tokens")

    def start_and_read(_):
        workflow_id = DBOS.start_workflow(talk).workflow_id
        return len(list(DBOS.read_stream(workflow_id, "tokens")))

    url = url if "://" in url else _in_wal_mode(url)
    DBOS(config={"system_database_url": url, "name": "bench", "log_level": "ERROR"})
    DBOS.launch()
    with ThreadPoolExecutor(streams) as readers, Stopwatch() as watch:
        check("items", sum(readers.map(start_and_read, range(streams))), jobs)
    DBOS.destroy()
    return watch.rate(jobs)


def _in_wal_mode(path):
    """DBOS leaves the slower journal on, but the file remembers this one."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    return f"sqlite:///{path}"


def _fill(url, engine, jobs):
    client = DBOSClient(system_database_url=url)
    target = {"queue_name": "bench", "workflow_name": "flow", "app_version": "1"}
    with engine.begin() as connection:
        for _ in range(jobs):
            client.enqueue_in_transaction(connection, target)
    client.destroy()
