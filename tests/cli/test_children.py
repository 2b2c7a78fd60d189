"""A child that a handler starts behaves as under plain Python, however the worker was started."""

import json
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.command import Shell
from tests.support.long import long

MODULE = """
import asyncio, contextlib, json, multiprocessing, signal, subprocess, sys, threading, time
import sniffio, trio
import actors

once = actors.Retry(attempts=1)

def own_handler(*_): ...

signal.signal(signal.SIGUSR1, own_handler)

async def library():
    return sniffio.current_async_library()

def child_state():
    return [
        signal.getsignal(signal.SIGTERM) == signal.SIG_DFL,
        signal.getsignal(signal.SIGINT) == signal.default_int_handler,
        signal.getsignal(signal.SIGUSR1) == own_handler,
        signal.set_wakeup_fd(-1) == -1,
        not signal.pthread_sigmask(signal.SIG_BLOCK, []),
        asyncio.run(library()) == "asyncio",
        not threading.Thread().daemon,
    ]

def terminated(child):
    child.start()
    child.terminate()  # At once, while the child may still have the worker's handlers.
    child.join(20)
    child.kill()
    return child.exitcode

def observe(method):
    context = multiprocessing.get_context(method)
    codes = {terminated(context.Process(target=time.sleep, args=[600])) for _ in range(3)}
    with context.Pool(1) as pool:
        state = pool.apply(child_state)
        pool.apply_async(time.sleep, [600])
    with subprocess.Popen(["sleep", "600"]) as program:
        program.terminate()
    unblocked = not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return {"codes": [*codes, program.returncode], "state": [*state, unblocked]}

@actors.task(name="in_thread", retry=once)
def in_thread(method: str) -> dict[str, list]:
    return observe(method)

@actors.task(name="in_loop", retry=once)
async def in_loop(method: str) -> dict[str, list]:
    return observe(method)

@contextlib.asynccontextmanager
async def serve(url):
    assert observe("fork")["codes"] == [-signal.SIGTERM] * 2
    async with actors.open_client(url) as client:
        async with actors.open_worker(client, [in_thread, in_loop]) as worker:
            yield worker

async def main():
    with trio.open_signal_receiver(signal.SIGTERM):
        async with actors.open_client("own.db") as client:
            async with actors.open_worker(client, [in_thread, in_loop]):
                for task in (in_thread, in_loop):
                    print(json.dumps(await (await client.enqueue(task.bind("fork"))).result()))

if __name__ == "__main__":
    trio.run(main)
"""

PLAIN = {"codes": [-signal.SIGTERM] * 2, "state": [True] * 8}


@pytest.fixture
def shell(tmp_path, sqlite_url):
    (tmp_path / "parent.py").write_text(MODULE)
    with closing(Shell(tmp_path, sqlite_url)) as opened:
        yield opened


@pytest.mark.parametrize(
    ("arguments", "methods"),
    [
        long(["parent"], ["fork", "spawn", "forkserver"]),
        (["parent", "--processes", 1], ["fork"]),
        (["parent:serve"], ["fork"]),
    ],
)
def test_children_of_the_command(shell, arguments, methods):
    worker = shell.start("worker", *arguments)
    worker.expect("is ready")
    calls = [("in_loop", "fork"), *(("in_thread", method) for method in methods)]
    for task, method in calls:
        done = shell.run("enqueue", f"parent:{task}", json.dumps({"method": method}), "--wait")
        assert json.loads(done.stdout) == PLAIN, (task, method)
    assert "stopping" not in worker.log
    assert worker.stop() == 0


def test_children_of_a_worker_in_a_program_that_receives_signals(shell):
    output = subprocess.check_output([sys.executable, "parent.py"], cwd=shell.directory, timeout=90)
    assert list(map(json.loads, output.splitlines())) == [PLAIN] * 2


def test_a_child_does_not_hide_its_worker_s_death_from_the_supervisor(shell):
    (shell.directory / "dying.py").write_text(
        "import os\nif os.fork() == 0:\n    open('release').read()\n    os._exit(0)\nos._exit(9)\n"
    )
    subprocess.run(["mkfifo", shell.directory / "release"], check=True)
    try:
        assert shell.start("worker", "dying", "--processes", 1).wait(60) == 9
    finally:
        (shell.directory / "release").write_text("")
