"""Load tests on real processes and real databases."""

import itertools
import json
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import psycopg
import pytest
from rich.console import Console

import actors
from actors.load import (
    Invariant,
    LoadError,
    fleet,
    parse_scenario,
    read_scenario,
    render_report,
    run_scenario,
)
from tests.support.long import long, long_on

EXAMPLES = Path(__file__).parents[2] / "examples" / "load"
NAMES = ["burst", "chaos", "fan-out", "noisy-tenant", "orders", "retry-storm", "steady"]
NAMES += ["long-jobs", "ordered-keys", "deploys", "backup"]
SMALL = 'producers = { tasks = "a", count = 20 }\n[tasks.a]\n'


@pytest.fixture(autouse=True)
def no_outer_database(monkeypatch):
    monkeypatch.delenv("ACTORS_DB", raising=False)


def shown(report):
    console = Console(width=100)
    with console.capture() as capture:
        console.print(render_report(report))
    return capture.get()


def command(directory, text, *arguments):
    (directory / "s.toml").write_text(text)
    return [sys.executable, "-m", "actors", "load", str(directory / "s.toml"), *arguments]


def load(directory, text, *arguments):
    return subprocess.run(command(directory, text, *arguments), capture_output=True, text=True)


def leftovers(url):
    if not url.startswith("postgres"):
        return list(Path(url).parent.glob("actors-load-*"))
    with psycopg.connect(url) as connection:
        query = "SELECT nspname FROM pg_namespace WHERE nspname LIKE 'actors_load%'"
        return connection.execute(query).fetchall()


# These run every time. The long tests run each scenario on both databases.
QUICK = {("chaos", "postgres")}
QUICK |= {(name, "sqlite") for name in ("fan-out", "orders", "retry-storm", "ordered-keys")}


@pytest.mark.parametrize(
    ("name", "url"),
    [x if x in QUICK else long(*x) for x in itertools.product(NAMES, ["sqlite", "postgres"])],
    indirect=["url"],
)
async def test_shipped_scenario(name, url):
    scenario = read_scenario(EXAMPLES / f"{name}.toml").scaled(0.1 if name == "chaos" else 0.05)
    # Expectations of speed depend on the machine, and a busy one needs more slack.
    report = await run_scenario(replace(scenario, expect=(), slack=1.0), url)
    assert report.passed, shown(report)
    assert report.total.completed > 20
    assert min(report.peak_memory_mb.values()) > 5
    assert {fault.kind for fault in report.faults} >= {f.kind for f in scenario.faults if f.at}
    assert set(report.dead_by_error) <= {"RetryBudgetSpent"}
    assert not leftovers(url)


async def test_jobs_already_there_are_not_touched(client, url):
    @actors.task(name="a")
    async def namesake() -> None: ...

    job = await client.enqueue(namesake.bind())
    before = await job.info()
    outage = '[[faults]]\nkind = "outage"\nat = 0\nduration = 0.1'
    report = await run_scenario(parse_scenario(SMALL + outage), url)
    assert report.passed, shown(report)
    assert await client.find() == [before]
    assert not (await client.snapshot()).workers
    assert "actors:" not in json.dumps(report.as_json())  # The user, whom the password follows.


async def test_the_schema_is_dropped_through_a_url_with_connect_timeout(postgres_url):
    await run_scenario(parse_scenario(SMALL), f"{postgres_url}?connect_timeout=30")
    assert not leftovers(postgres_url)


@long_on("postgres")
def test_ctrl_c_leaves_nothing_behind(tmp_path, url):
    text = SMALL + 'run_time = 600\nthread = true\n[workers]\ncount = 2\n[[faults]]\nkind = "stop"'
    with running(tmp_path, text + "\nat = 0\nduration = 600", url) as (runner, workers):
        runner.send_signal(signal.SIGINT)
        assert "Traceback" not in runner.communicate(timeout=60)[1]
        assert runner.returncode == 130
        assert [worker.is_running() for worker in workers] == [False, False]
    assert not leftovers(url)


def test_workers_do_not_outlive_a_killed_runner(tmp_path, sqlite_url):
    with running(tmp_path, SMALL + "run_time = 600", sqlite_url) as (runner, [worker]):
        runner.kill()
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                psutil.wait_procs([worker], timeout=0.05)
        assert runner.wait() == -signal.SIGKILL


@contextmanager
def running(directory, text, url):
    """The command and its workers, once it has begun to produce."""
    arguments = command(directory, text, "--db", url)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as runner:
        try:
            assert any(line.startswith(("producing", "draining")) for line in runner.stderr)
            yield runner, psutil.Process(runner.pid).children()
        finally:
            runner.kill()


def test_a_failed_expectation_fails_the_command(tmp_path):
    text = """
    producers = { tasks = "[/x]", count = 20 }
    tasks."[/x]" = { failure_rate = 1, retry = { attempts = 2, base = 0 } }
    expect = [{ max_dead = 0 }, { key = "nobody", max_dead = 0 }, { max_memory_mb = 5000 }]
    """
    done = load(tmp_path, text, "--json", tmp_path / "out.json")
    assert done.returncode == 1, done.stderr
    assert "give other commands --db " in done.stderr
    assert "FAIL  dead jobs at most 0 (was 20)" in done.stdout
    report = json.loads((tmp_path / "out.json").read_text())
    assert [each["passed"] for each in report["expectations"]] == [False, False, True]
    assert report["tasks"]["[/x]"]["attempts"] == 40


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        (SMALL + "kyes = 1", [], "s.toml: unknown key tasks.a.kyes; did you mean 'keys'?"),
        (SMALL, ["--db", "mysql://me:secret@127.0.0.1/x"], "is not supported"),
        (SMALL, ["--db", "me:secret@127.0.0.1/x"], "lacks its scheme"),
        (SMALL + '[workers]\nstate = "json:loads"', [], "worker 1 exited with status 1: TypeError"),
    ],
    ids=["scenario", "database", "scheme", "worker"],
)
def test_a_run_that_cannot_start_says_why(tmp_path, text, arguments, words):
    done = load(tmp_path, text, *arguments)
    assert done.returncode == 2
    assert words in done.stderr
    assert "Traceback" not in done.stderr and "secret" not in done.stderr


def test_the_database_may_come_from_the_environment(tmp_path, sqlite_url, monkeypatch):
    monkeypatch.setenv("ACTORS_DB", sqlite_url)
    report = json.loads(load(tmp_path, SMALL, "--json", "-").stdout)
    assert report["store"] == f"SQLite, in {tmp_path}"
    assert not Path(sqlite_url).exists()


def test_own_tasks_and_limits_that_workers_ignore(tmp_path):
    """A violation planted in a real run: only the runner sees the limits of `leaky`."""
    (tmp_path / "mine.py").write_text("""
import contextlib, datetime, sys, trio, actors

print("nor does what a module prints")
limits = {} if sys.argv == ["-c"] else {"max_concurrent": 1, "rate_limit": "1/m"}

@contextlib.asynccontextmanager
async def resources():
    yield [trio.Event()]

@actors.task(**limits)
async def leaky(day: datetime.date) -> None:
    print("what a task prints does no harm")
    job = actors.current_job()
    job.spawn_child(child.bind())
    if job.id == 3:
        job.state(trio.Event).set()
    await job.state(trio.Event).wait()

@actors.task
def child() -> None: ...
""")
    text = """
    producers = { tasks = "a", count = 3 }
    tasks.a = { use = "mine:leaky", arguments = { day = "2030-01-02" } }
    workers = { state = "mine:resources" }
    """
    done = load(tmp_path, text, "--json", "-")
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    failed = {each["claim"] for each in report["invariants"] if not each["passed"]}
    assert failed == {Invariant.CAPS, Invariant.RATES}
    assert report["tasks"]["mine.child"]["completed"] == 3


def test_named_limits_and_order_that_workers_ignore(tmp_path):
    (tmp_path / "mine.py").write_text("""
import sys, trio, actors

in_worker = sys.argv == ["-c"]
disk = actors.Limit("disk", max_concurrent=100 if in_worker else 10)
all_started = trio.Event()

@actors.task(limits=[disk], ordered=None if in_worker else "strict")
async def leaky() -> None:
    if actors.current_job().id == 3:
        all_started.set()
    await all_started.wait()
""")
    text = """
    producers = { tasks = "a", count = 3, key = "acme" }
    tasks.a = { use = "mine:leaky", cost = { disk = 4 } }
    """
    report = json.loads(load(tmp_path, text, "--json", "-").stdout)
    failed = {each["claim"] for each in report["invariants"] if not each["passed"]}
    assert failed == {Invariant.COSTS, Invariant.ORDER}


async def test_handlers_of_every_kind_share_a_limit(url):
    scenario = parse_scenario("""
    producers = { tasks = ["in_trio", "in_asyncio", "in_thread", "in_process"], count = 60 }
    workers = { processes = 1 }
    limits.disk = { max_concurrent = 10 }
    [tasks]
    in_trio = { limits = "disk", cost.disk = [0, 10], run_time = 0.002 }
    in_asyncio = { limits = "disk", cost.disk = 4, run_time = 0.002, runs_in = "asyncio" }
    in_thread = { limits = "disk", cost.disk = 6, run_time = 0.002, thread = true }
    in_process = { runs_in = "process", children = { task = "in_trio", count = 1 } }
    """)
    report = await run_scenario(scenario, url)
    assert report.passed, shown(report)
    assert report.total.completed == 60 + report.tasks["in_process"].jobs > 60


async def test_each_row_of_a_batch_has_its_own_luck_wherever_it_runs(sqlite_url):
    text = 'producers = { tasks = ["a", "b", "c", "d"], count = 200 }\nworkers.processes = 1\n'
    places = ["", "thread = true", 'runs_in = "asyncio"', 'runs_in = "process"']
    for name, place in zip("abcd", places, strict=True):
        text += f"""[tasks.{name}]
        batch = {{ size = 20, max_wait = 0.01 }}
        max_concurrent = 1
        failure_rate = 0.5
        retry = {{ attempts = 2, base = 0 }}
        {place}
        """
    report = await run_scenario(parse_scenario(text), sqlite_url)
    assert report.passed, shown(report)
    assert all(0 < each.dead < each.completed < each.attempts for each in report.tasks.values())


async def test_a_run_that_times_out_names_the_dead_job_that_holds_a_key():
    task = 'ordered = "strict"\nkeys = 1\nfailure_rate = 1\nretry.attempts = 1'
    report = await run_scenario(parse_scenario(f"drain_timeout = 2\n{SMALL}{task}"))
    assert "ordered behind job 1, which is dead" in shown(report)


async def test_a_run_ends_when_its_workers_keep_exiting(tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "_MOST_EXITS", 2)
    source = "import os, actors\n@actors.task\nasync def leave() -> None: os._exit(3)"
    (tmp_path / "leaving.py").write_text(source)
    text = SMALL + 'use = "leaving:leave"\n[workers]\nlease = 0.2'
    with pytest.raises(LoadError, match="worker 1 exited with status 3"):
        await run_scenario(parse_scenario(text, tmp_path / "s.toml"))


async def test_a_run_is_bounded_in_time():
    report = await run_scenario(parse_scenario("drain_timeout = 1\n" + SMALL + "run_time = 600"))
    assert not report.passed
    assert "raise drain_timeout" in shown(report)


async def test_a_run_that_times_out_names_the_task_that_no_worker_serves():
    scenario = parse_scenario(f"drain_timeout = 2\n{SMALL}")
    # The reader refuses this, but cannot foresee a child from another module, which ends alike.
    elsewhere = replace(scenario.workers[0], queues=("other",))
    report = await run_scenario(replace(scenario, workers=(elsewhere,)))
    assert "task a in queue default: no worker" in shown(report)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (r"raise OSError('no route\nsee manual')", r"status 1: OSError: no route\nsee manual"),
        ("os._exit(3)", "status 3: it raised nothing"),
    ],
)
def test_the_cause_of_a_worker_s_exit_is_not_guessed_from_its_log(tmp_path, ending, cause):
    source = f"import os\ndef state():\n    print('chatter', flush=True)\n    {ending}"
    (tmp_path / "mine.py").write_text(source)
    done = load(tmp_path, SMALL + '[workers]\nstate = "mine:state"')
    assert cause in done.stderr and "chatter" not in done.stderr


async def test_a_url_may_name_a_driver(postgres_url):
    text = 'producers = { tasks = "a", count = 2 }\ntasks.a = { workflow = { pays = true } }'
    url = postgres_url.replace("postgresql://", "postgresql+asyncpg://") + "?ssl=disable"
    for network in ("", "\nnetwork = { round_trip = 0.001 }"):
        assert (await run_scenario(parse_scenario(text + network), url)).passed
