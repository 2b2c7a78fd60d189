"""`actors worker` as the first process of a container."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from tests.support.command import Shell, until
from tests.support.long import long

MODULE = """
import logging, logging.handlers, os, signal, subprocess, time
import actors

signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"got SIGUSR1\\n"))

@actors.task(retry=actors.Retry(attempts=1))
def leave_orphans() -> list[int]:
    # Each shell ends long before its exit code is asked for, and leaves an orphan that ends too.
    shells = [
        subprocess.Popen(f"true & exit {n}", shell=True, stdout=subprocess.PIPE) for n in range(20)
    ]
    for shell in shells:
        shell.stdout.read()
    return [shell.wait() for shell in shells]

@actors.task
async def print_and_block() -> None:
    buffered = logging.handlers.MemoryHandler(100, target=logging.FileHandler("audit.log"))
    logging.getLogger("audit").addHandler(buffered)
    logging.getLogger("audit").warning("a buffered record")
    print("a whole line")
    print("half a line", end="")
    os.write(2, b"handler blocks\\n")
    time.sleep(600)
"""

NAMESPACE = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
# 36 is PR_SET_CHILD_SUBREAPER, which outlasts the exec.
SUBREAPER = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0); "
    "os.execv(sys.argv[1], sys.argv[1:])"
)


@pytest.fixture
def shell(tmp_path, sqlite_url):
    (tmp_path / "boxed.py").write_text(MODULE)
    with closing(Shell(tmp_path, sqlite_url)) as opened:
        yield opened


@pytest.fixture(params=["process 1", "subreaper"])
def start_first(request, shell):
    """Starts the command as the one that adopts orphans. Gives its output, and the process."""
    if sys.platform != "linux":
        pytest.skip("containers are Linux's")
    in_namespace = request.param == "process 1"
    if in_namespace and (not shutil.which("unshare") or subprocess.call([*NAMESPACE, "true"])):
        pytest.skip("this machine allows no PID namespace")

    def start(*arguments, ready="is ready"):
        shell.prefix = NAMESPACE if in_namespace else [sys.executable, "-c", SUBREAPER]
        running = shell.start("worker", *arguments)
        shell.prefix = []
        running.expect(ready)
        return running, running.children()[0] if in_namespace else psutil.Process(running.pid)

    return start


@pytest.mark.parametrize("flags", [[], long(["--processes", 1])])
def test_orphans_are_collected_and_handlers_keep_their_exit_codes(shell, start_first, flags):
    running, first = start_first("boxed", *flags)
    workers = first.children()
    assert json.loads(shell.run("enqueue", "boxed:leave_orphans", "--wait").stdout) == [*range(20)]
    until(lambda: first.children() == workers)
    first.send_signal(signal.SIGUSR1)
    running.expect("got SIGUSR1")
    first.terminate()
    assert running.wait(60) == 0, running.log
    assert "stopped" in running.log


def test_a_signal_to_every_process_counts_once(shell, start_first):
    job = shell.run("enqueue", "shop:wait_for", '{"path": "go"}').stdout.strip()
    running, first = start_first("shop", "--grace", "10m", ready="handler began")
    for process in [*first.children(), first]:
        process.terminate()
    running.expect("stopping")
    assert json.loads(shell.run("show", job, "--json").stdout)["state"] == "running"
    (shell.directory / "go").touch()
    assert running.wait(60) == 0, running.log
    assert json.loads(shell.run("show", job, "--json").stdout)["result"] == "released"


def test_the_container_ends_when_its_worker_is_killed(start_first):
    running, first = start_first("shop")
    [worker] = first.children()
    worker.kill()
    assert running.wait(60) == 128 + signal.SIGKILL


def test_a_signal_ends_a_slow_import(shell, start_first):
    (shell.directory / "slow.py").write_text("import time; print('importing'); time.sleep(600)")
    running, first = start_first("slow", ready="importing")
    first.terminate()
    assert running.wait(60) == 0, running.log


def test_output_comes_line_by_line_and_outlasts_a_forced_exit(shell):
    shell.run("enqueue", "boxed:print_and_block")
    worker = shell.start("worker", "boxed", "--stop-timeout", 0)
    worker.expect("handler blocks")
    assert "a whole line" in worker.log
    assert worker.stop() == 6
    assert "half a line" in worker.log
    assert "a buffered record" in (shell.directory / "audit.log").read_text()
