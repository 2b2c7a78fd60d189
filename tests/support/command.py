"""Runs the `actors` command in real processes, in a directory that holds a user's module."""

import os
import signal
import subprocess
import sys
import time

import psutil

MODULE = """
import contextlib, os, pathlib, threading, time
import trio
import actors

once = actors.Retry(attempts=1)

@actors.task
async def add(a: int, b: int = 1) -> int:
    return a + b

@actors.task
async def echo(text: str) -> str:
    return text

@actors.task(retry=once)
async def fail(message: str) -> None:
    raise ValueError(message)

@actors.task(max_concurrent_per_key=1)
async def keyed() -> None: ...

@actors.task(retry=once)
async def wait_for(path: str) -> str:
    print("handler began", flush=True)
    while not os.path.exists(path):
        await trio.sleep(0.01)
    return "released"

@actors.task(retry=once)
def stubborn_thread() -> None:
    print("handler began", flush=True)
    # Unlike the handler's own thread, this one is no daemon, so Python waits for it at exit.
    threading.Thread(target=time.sleep, args=[600], daemon=False).start()
    time.sleep(600)

@actors.task(retry=once)
async def block_the_loop() -> None:
    print("handler began", flush=True)
    time.sleep(600)

@actors.task
async def greet() -> str:
    return actors.current_job().state(str)

@contextlib.asynccontextmanager
async def serve(url):
    async with actors.open_client(url) as client:
        async with actors.open_worker(client, [greet], state=["hello"]) as worker:
            yield worker
    await trio.Path("closed").touch()

@contextlib.asynccontextmanager
async def broken(url):
    raise KeyError("API_TOKEN")
    yield

async def undecorated(url): ...
"""


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Running(subprocess.Popen):
    """Both output streams go to one file."""

    def __init__(self, command, log, **options):
        self._log = log
        with log.open("wb") as output:
            super().__init__(command, stdout=output, stderr=output, process_group=0, **options)

    @property
    def log(self):
        return self._log.read_text()

    def expect(self, text, times=1):
        until(lambda: self.log.count(text) >= times or self.poll() is not None)
        assert self.log.count(text) >= times, self.log

    def children(self):
        return psutil.Process(self.pid).children()

    def stop(self):
        self.terminate()
        return self.wait(60)


class Shell:
    def __init__(self, directory, url):
        self.directory = directory
        self.url = url
        self.prefix = []  # A program that runs the command.
        self._started = []
        (directory / "shop.py").write_text(MODULE)

    def _launch(self, arguments):
        # -P leaves the directory off the path, as the installed script does.
        command = [*self.prefix, sys.executable, "-P", "-m", "actors", *map(str, arguments)]
        outer = {name: value for name, value in os.environ.items() if "ACTORS_" not in name}
        outer.pop("PYTHONUNBUFFERED", None)
        return command, {"cwd": self.directory, "env": outer | {"ACTORS_DB": self.url}}

    def run(self, *arguments, code=0, stdin=""):
        command, options = self._launch(arguments)
        done = subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=60, **options
        )
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def start(self, *arguments):
        command, options = self._launch(arguments)
        log = self.directory / f"{len(self._started)}.log"
        self._started.append(Running(command, log, stdin=subprocess.DEVNULL, **options))
        return self._started[-1]

    def close(self):
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
