"""Workers and children that are replaced: past their bounds, at a reload, or when they ask."""

import os
import signal
import threading
from collections import Counter
from contextlib import closing

import psutil
import pytest

import actors
import actors.blocking
from tests.support.command import Shell, is_gone, until

LEAKING = """
import os, time
import psutil
import actors

with open("imports", "a") as file:
    file.write(f"{os.getpid()}\\n")
kept = []

def leak(number: int, size: int) -> None:
    kept.append(b"x" * size)
    with open("runs", "a") as file:
        file.write(f"{number} {os.getpid()} {psutil.Process().memory_info().rss}\\n")

in_thread = actors.task(name="thread")(leak)

@actors.task(name="process", runs_in="process")
def in_process(number: int, size: int) -> None:
    leak(number, size)

@actors.task(name="wait_for")
def wait_for(path: str) -> int:
    print("handler began", flush=True)
    while not os.path.exists(path):
        time.sleep(0.01)
    return os.getpid()
"""
ASKING = """
import contextlib, os, threading, time
import actors

kept = {}
life = os.urandom(8).hex()

@actors.task(name="ask")
def ask(sticks: bool) -> str:
    if sticks:
        threading.Thread(target=time.sleep, args=[600], daemon=False).start()
    os.chdir("/")
    kept["worker"]._runtime.drain.replace("a test says so")
    return life

@contextlib.asynccontextmanager
async def serve(url):
    async with actors.open_client(url) as client, actors.open_worker(client, [ask]) as worker:
        kept["worker"] = worker
        yield worker
"""


@pytest.fixture
def shell(tmp_path, sqlite_url):
    with closing(Shell(tmp_path, sqlite_url)) as opened:
        (tmp_path / "leaking.py").write_text(LEAKING)
        yield opened


@pytest.fixture
def client(shell):
    with actors.blocking.open_client(shell.url) as opened:
        yield opened


def call(name, **arguments):
    namespace = {}
    exec(f"def stand_in({', '.join(arguments)}): ...", namespace)
    return actors.task(name=name)(namespace["stand_in"]).bind(**arguments)


def leak(shell, client, place, jobs, size):
    """The number, process and resident bytes of each run."""
    for job in client.enqueue_many([call(place, number=n, size=size) for n in range(jobs)]):
        job.result(timeout=120)
    lines = (shell.directory / "runs").read_text().splitlines()
    runs = [tuple(map(int, line.split())) for line in lines]
    assert sorted(number for number, _, _ in runs) == list(range(jobs))
    return runs


@pytest.mark.parametrize("place", ["thread", "process"])
def test_a_leaking_task_stays_within_its_memory(shell, client, place):
    flags = "--max-memory", "150MB", "--concurrency", 4, "--job-processes", 1
    worker = shell.start("worker", "leaking", *flags)
    runs = leak(shell, client, place, jobs=1000, size=200_000)
    assert len({pid for _, pid, _ in runs}) > 1
    assert max(used for _, _, used in runs) < 152_000_000
    assert worker.stop() == 0


@pytest.mark.parametrize("place", ["thread", "process"])
def test_no_process_runs_more_than_max_jobs(shell, client, place):
    worker = shell.start("worker", "leaking", "--max-jobs", 7, "--job-processes", 1)
    runs = leak(shell, client, place, jobs=16, size=1)
    assert sorted(Counter(pid for _, pid, _ in runs).values()) == [2, 7, 7]
    children = psutil.Process(worker.pid).children(recursive=True)
    assert worker.stop() == 0
    until(lambda: all(map(is_gone, children)))


def test_a_spare_takes_over_while_a_long_job_outlasts_the_grace(shell, client):
    (shell.directory / "long.py").write_text("from leaking import wait_for")
    worker = shell.start("worker", "long", "--max-jobs", 2, "--grace", 0, "--concurrency", 2)
    imports = shell.directory / "imports"
    until(lambda: imports.exists() and len(imports.read_text().split()) == 2)
    first, spare = map(int, imports.read_text().split())
    long, *short = client.enqueue_many([call("wait_for", path=x) for x in ("go", ".", ".")])
    assert [job.result(timeout=60) for job in short] == [first, spare]
    (shell.directory / "go").touch()
    assert long.result(timeout=60) == first
    assert worker.log.count("handler began") == 3
    assert worker.stop() == 0


@pytest.mark.long
@pytest.mark.parametrize(("number", "crashes"), [(signal.SIGKILL, 1), (signal.SIGTERM, 0)])
def test_the_job_of_a_replaced_process_that_is_killed_runs_again(shell, client, number, crashes):
    (shell.directory / "long.py").write_text("from leaking import wait_for")
    worker = shell.start("worker", "long", "--max-jobs", 2, "--grace", 0, "--concurrency", 2)
    long, *short = client.enqueue_many([call("wait_for", path=x) for x in ("go", ".", ".")])
    replaced, successor = [job.result(timeout=60) for job in short]
    os.kill(replaced, number)
    worker.expect("handler began", 4)
    (shell.directory / "go").touch()
    assert (long.result(timeout=60), long.info().crashes) == (successor, crashes)
    assert worker.stop() == 0


@pytest.mark.parametrize(
    ("flags", "sticks"), [([], False), (["--stop-timeout", 1], True), (["--processes", 1], False)]
)
def test_a_worker_that_asks_is_replaced_with_or_without_a_supervisor(shell, client, flags, sticks):
    (shell.directory / "asking.py").write_text(ASKING)
    worker = shell.start("worker", "asking:serve", *flags)
    first = client.enqueue(call("ask", sticks=sticks)).result(timeout=60)
    worker.expect("is ready", 2)
    assert "replaced, since a test says so" in worker.log
    assert client.enqueue(call("ask", sticks=False)).result(timeout=60) != first
    worker.expect("is ready", 3)
    assert worker.stop() == 0


def test_reload_serves_each_save_and_waits_out_a_syntax_error(shell, client):
    module = shell.directory / "app.py"
    source = "import actors\n@actors.task(name='version')\ndef version(): return {}\n"
    module.write_text(source.format("("))
    worker = shell.start("worker", "app", "--reload")
    worker.expect("waiting for the next save")
    assert "app.py, line 3" in worker.log
    for version in (1, 2):
        module.write_text(source.format(version))
        os.utime(module, (1e9, 1e9))  # As if both were saved within one second.
        worker.expect("is ready", version)
        assert client.enqueue(call("version")).result(timeout=60) == version
    module.write_text(source.format("("))
    worker.expect("waiting for the next save", 2)
    assert worker.stop() == 0


@actors.task(runs_in="process")
def own_pid() -> int:
    return os.getpid()


async def test_recycle_replaces_a_workers_children_between_jobs(sqlite_url):
    options = {"processes": 1, "recycle": actors.Recycle(jobs=2)}
    async with (
        actors.open_client(sqlite_url) as client,
        actors.open_worker(client, [own_pid], **options),
    ):
        pids = [await (await client.enqueue(own_pid.bind())).result() for _ in range(4)]
    assert pids[0] == pids[1] != pids[2] == pids[3]
    assert not any(map(psutil.pid_exists, pids))


def test_any_thread_may_have_a_worker_stop_claiming_and_see_its_jobs_through(client):
    began, may_end = threading.Event(), threading.Event()

    @actors.task(name="slow")
    def slow() -> bool:
        began.set()
        return may_end.wait(60)

    with actors.blocking.open_worker(client, [slow], grace=0, concurrency=1) as worker:
        first = client.enqueue(slow.bind())
        assert began.wait(60)
        worker.stop_claiming()
        second = client.enqueue(slow.bind())
        may_end.set()
        worker.wait_stopped()
    assert (first.result(), second.info().state) == (True, "pending")


@pytest.mark.parametrize(
    ("given", "size"),
    [("1GB", 10**9), ("1.5 gb", 15 * 10**8), ("512Mi", 2**29), ("2GiB", 2**31), (5000, 5000)],
)
def test_sizes(given, size):
    assert actors.Recycle(memory=given).memory == size


@pytest.mark.parametrize("given", ["200000", "0MB", "1,5GB", "lots", -1, 1.5, True])
def test_a_size_that_could_be_misread_is_refused(given):
    with pytest.raises(actors.ConfigError, match="memory="):
        actors.Recycle(memory=given)
