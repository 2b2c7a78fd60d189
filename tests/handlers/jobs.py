"""Tasks for child processes, which have to import them."""

import ctypes
import dataclasses
import logging
import os
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import trio

import actors

ONCE = actors.Retry(attempts=1)
in_process = actors.task(runs_in="process", retry=ONCE)


class Money:
    """Only a converter can store it."""

    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return self.cents == other.cents


@dataclasses.dataclass
class Greeting:
    text: str


class Awkward(Exception):
    """Its pickle cannot be loaded, and it holds something that has none."""

    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status, self.lock = status, threading.Lock()


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.005)


@actors.task
async def double(number: int) -> int:
    return 2 * number


@in_process
def pid(gate: str = "") -> int:
    if gate:
        actors.blocking.current_job().progress(os.getpid())
        wait_for(gate)
    return os.getpid()


@in_process
def other_pid(gate: str = "") -> int:
    return pid(gate)


@in_process
def hold_the_gil() -> None:
    program = subprocess.Popen(["sleep", "600"])
    actors.current_job().progress(os.getpid(), program.pid)
    time.sleep(0.1)  # The thread that sends progress needs the GIL.
    ctypes.PyDLL(None).sleep(600)


@in_process
def die(marker: str = "") -> str:
    if marker and os.path.exists(marker):
        return "survived"
    if marker:
        Path(marker).touch()
    os._exit(7)


@actors.task(runs_in="process", retry=actors.Retry(attempts=3, base=0, on=(Awkward, LookupError)))
def fail(how: str, marker: str = "") -> int:
    class Local(LookupError):
        pass

    job = actors.blocking.current_job()
    if how == "snooze" and not os.path.exists(marker):
        Path(marker).touch()
        raise actors.Snooze(0)
    errors = {
        "awkward": Awkward(status=503),
        "local": Local("gone"),
        "group": ExceptionGroup("both", [Awkward(status=1), Local("gone")]),
        "uncovered": ValueError("bad"),
        "exit": SystemExit(3),
        "give up": actors.GiveUp("no"),
        "later": actors.RetryAfter(3600),
    }
    if how in errors:
        raise errors[how]
    return job.attempt


@in_process
def unsendable():
    return threading.Lock()


@in_process
def echo(text: str) -> str:
    return text


@in_process
def add_tax(price: Money, again: bool = False) -> Money:
    if again:
        return actors.blocking.current_job().client.enqueue(add_tax.bind(price)).result()
    return Money(price.cents + 1)


@in_process
def look_around() -> dict:
    job = actors.blocking.current_job()
    trio.from_thread.check_cancelled()
    with ThreadPoolExecutor(4) as threads:
        doubled = list(threads.map(lambda n: job.client.enqueue(double.bind(n)).result(), range(8)))
    last = trio.run(actors.current_job().client.enqueue, double.bind(0))
    logging.getLogger("shop").warning("seen %d", 1, extra={"lock": threading.Lock()})
    job.progress(1, 1, "done")
    return {
        "id": job.id,
        "state": job.state(Greeting).text,
        "doubled": doubled,
        "watched": [str(info.state) for info in job.client.job(last.id).watch()][-1],
        "headers": job.headers,
        "found": len(job.client.find(task=double)),
        "workers": len(job.client.snapshot().workers),
    }


@in_process
def use_state() -> None:
    actors.current_job().state(threading.Event)


@in_process
def enqueue_in_transactions(url: str) -> None:
    client = actors.blocking.current_job().client
    connection = psycopg.connect(url) if "://" in url else sqlite3.connect(url)
    for number, end in [(1, connection.rollback), (2, connection.commit)]:
        client.enqueue(double.bind(number), connection=connection)
        end()
    connection.close()


@in_process
def await_on_own_client(url: str) -> int:
    with actors.blocking.open_client(url) as client:
        return client.enqueue(pid.bind()).result()


def add_up(parent_pid: int, children: actors.blocking.Children[int]) -> list[int]:
    assert [child.result for child in children] == children.results()
    return [parent_pid, os.getpid(), sum(children.results())]


@actors.task(runs_in="process", retry=ONCE, finalize=add_up)
def fan_out(count: int) -> int:
    first = double.bind(0)
    actors.current_job().spawn_child(first)
    rest = [double.bind(n).options(depends_on=[first]) for n in range(1, count)]
    actors.blocking.current_job().spawn_children(rest)
    return os.getpid()


@actors.task(
    runs_in="process", retry=ONCE, abort=lambda path: Path(path).write_text(f"{os.getpid()}")
)
def clean_up_after(path: str) -> str:
    actors.current_job().spawn_child(unsendable.bind())
    return path
