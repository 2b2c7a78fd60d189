"""Real worker processes, and a record of what they did that is kept outside the queue."""

import inspect
import json
import logging
import multiprocessing
import os
import pkgutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import trio

import actors
from tests.support.waiting import until

# Forks of a parent that has done the imports start in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "actors.store.drivers.postgres.driver",
        "actors.store.drivers.sqlite.driver",
        "psycopg",
        "pytest",
    ]
)


class Note(NamedTuple):
    event: str
    value: Any
    pid: int
    at: float


@dataclass(frozen=True)
class Record:
    """A file that any process appends notes to. It can be a task's argument."""

    path: Path

    def note(self, event, value=None):
        line = json.dumps([event, value, os.getpid(), time.time()]) + "\n"
        with self.path.open("ab", buffering=0) as file:
            file.write(line.encode())

    def notes(self, event):
        # A last line without its newline is still being written.
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return [note for line in lines if (note := Note(*json.loads(line))).event == event]

    def values(self, event):
        return [note.value for note in self.notes(event)]

    async def wait(self, event, count=1):
        """The notes of `event`, once there are at least `count`."""
        await until(lambda: len(self.notes(event)) >= count)
        return self.notes(event)


class Processes:
    """Starts `multiprocessing.Process`es, and kills those that outlive the `with` block."""

    def __enter__(self):
        self._started = []
        return self

    def __exit__(self, *exc_info):
        for process in self._started:
            process.kill()
        for process in self._started:
            process.join()

    def run(self, function, *args):
        """Run a module-level function, under `trio.run` if it is async. `args` are pickled."""
        process = _context.Process(target=_main, args=(function, args))
        process.start()
        self._started.append(process)
        return process

    def worker(self, url, tasks, **options):
        """Serve module-level tasks until killed. The lease is one second unless given."""
        names = [f"{task.function.__module__}:{task.function.__name__}" for task in tasks]
        return self.run(_serve, url, names, {"lease": 1, **options})


async def exit_code(process, patience=30):
    await until(lambda: process.exitcode is not None, patience)
    return process.exitcode


def _main(function, args):
    # A test run that was started in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.basicConfig(format="%(asctime)s [%(process)d] %(message)s")
    if inspect.iscoroutinefunction(function):
        trio.run(function, *args)
    else:
        function(*args)


async def _serve(url, names, options):
    async with actors.open_client(url) as client:
        await actors.serve_worker(client, [pkgutil.resolve_name(name) for name in names], **options)
