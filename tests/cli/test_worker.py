"""`actors worker`, in real processes."""

import os
import signal
from contextlib import closing

import pytest
import trio

import actors
from tests.support.command import Shell, is_gone, until
from tests.support.long import long_on
from tests.support.postgres import free_port, with_port

READY = "is ready"


@pytest.fixture
def shell(tmp_path, sqlite_url):
    with closing(Shell(tmp_path, sqlite_url)) as opened:
        yield opened


def with_client(shell, action):
    async def main():
        async with actors.open_client(shell.url) as client:
            return await action(client)

    return trio.run(main)


def enqueue(shell, name, **arguments):
    # Binding needs the worker's parameter names, but not its module.
    namespace = {}
    exec(f"def stand_in({', '.join(arguments)}): ...", namespace)
    call = actors.task(name=f"shop.{name}")(namespace["stand_in"]).bind(**arguments)
    return with_client(shell, lambda client: client.enqueue(call)).id


def info(shell, job_id):
    return with_client(shell, lambda client: client.job(job_id).info())


def test_serves_a_module_from_the_current_directory(shell, url):
    shell.url = url
    worker = shell.start("worker", "shop.py", "--concurrency", 3, "--lease", "1m", "--keep", 5)
    worker.expect("concurrency 3")
    assert shell.run("enqueue", "shop:add", '{"a": 2, "b": 3}', "--wait").stdout == "5\n"
    failed = shell.run("enqueue", "shop:fail", r'{"message": "\u001b[2J"}', "--wait", code=1)
    assert r"ValueError: \x1b[2J" in failed.stderr
    assert worker.stop() == 0
    assert "shop.fail" in worker.log
    assert "\x1b" not in worker.log


def test_a_signal_lets_running_jobs_end_and_starts_no_others(shell):
    job = enqueue(shell, "wait_for", path="go")
    worker = shell.start("worker", "shop", "--grace", "10m", "--concurrency", 1)
    worker.expect("handler began")
    later = enqueue(shell, "add", a=1)
    worker.terminate()
    worker.expect("stopping")
    (shell.directory / "go").touch()
    assert worker.wait(60) == 0
    assert info(shell, job).result == "released"
    assert info(shell, later).state == "pending"


@long_on("postgres")
def test_three_shutdowns_spend_no_attempt(shell, url):
    shell.url = url
    job = enqueue(shell, "wait_for", path="never")
    for _ in range(3):
        worker = shell.start("worker", "shop", "--grace", "50ms")
        worker.expect("handler began")
        assert worker.stop() == 0
        stored = info(shell, job)
        assert (stored.state, stored.attempts, stored.crashes) == ("pending", 0, 0)


def test_a_second_signal_skips_the_wait(shell):
    job = enqueue(shell, "wait_for", path="never")
    worker = shell.start("worker", "shop", "--grace", "10m")
    worker.expect("handler began")
    worker.send_signal(signal.SIGINT)
    worker.expect("stopping")
    worker.send_signal(signal.SIGINT)
    assert worker.wait(60) == 0
    assert info(shell, job).state == "pending"


@pytest.mark.parametrize("task", ["stubborn_thread", "block_the_loop"])
def test_exits_by_the_deadline_and_leaves_the_job_to_its_lease(shell, task):
    job = enqueue(shell, task)
    worker = shell.start("worker", "shop", "--grace", 0, "--stop-timeout", 1, "--lease", "10m")
    worker.expect("handler began")
    assert worker.stop() == 6
    assert "deadline" in worker.log
    assert info(shell, job).state == "running"


def test_a_factory_opens_and_closes_its_own_resources(shell):
    worker = shell.start("worker", "shop:serve")
    job = enqueue(shell, "greet")
    assert with_client(shell, lambda client: client.job(job).result()) == "hello"
    assert worker.stop() == 0
    assert (shell.directory / "closed").exists()


def test_serves_several_modules_that_may_share_tasks(shell):
    (shell.directory / "mail.py").write_text(
        "import actors\nfrom shop import add\n@actors.task\ndef send() -> str: return 'sent'"
    )
    worker = shell.start("worker", "mail", "shop.py", "--processes", 1)
    assert shell.run("enqueue", "mail:send", "--wait").stdout == '"sent"\n'
    job = enqueue(shell, "echo", text="hi")
    assert with_client(shell, lambda client: client.job(job).result()) == "hi"
    assert worker.stop() == 0
    assert "give MODULE:NAME alone" in shell.run("worker", "shop:serve", "mail", code=2).stderr
    assert "Name a module" in shell.run("worker", code=2).stderr


SET_UP = """
import contextlib, actors

@actors.task(queue="b")
async def own_concurrency() -> int:
    async with actors.open_worker(actors.current_job().client, [], concurrency=9) as worker:
        return worker.concurrency

@contextlib.asynccontextmanager
async def serve(url):
    options = {"concurrency": 7, "lease": 20, "retention": actors.Retention(5, 60), "queues": ["a"]}
    async with (
        actors.open_client(url) as client,
        actors.open_worker(client, [own_concurrency], **options) as worker,
    ):
        print("settings:", worker.lease, worker._runtime.settings.retention)
        yield worker
"""


def test_flags_win_over_a_set_up_function_and_leave_it_the_rest(shell, postgres_url):
    shell.url = postgres_url
    (shell.directory / "app.py").write_text(SET_UP)
    flags = ["--concurrency", 2, "--queue", "b", "--keep", 3, "--schema", "jobs"]
    worker = shell.start("worker", "app:serve", *flags)
    worker.expect("concurrency 2")
    assert f"settings: 20.0 {actors.Retention(3, 60)}" in worker.log
    assert shell.run("enqueue", "app:own_concurrency", "--wait", "--schema", "jobs").stdout == "9\n"
    assert worker.stop() == 0


def test_processes_are_restarted_and_share_one_group_signal(shell):
    supervisor = shell.start("worker", "shop", "--processes", 2, "--grace", "10m")
    supervisor.expect(READY, 2)
    supervisor.children()[0].kill()
    supervisor.expect("died of signal 9")
    supervisor.expect(READY, 3)
    children = supervisor.children()
    assert len(children) == 2

    job = enqueue(shell, "wait_for", path="go")
    supervisor.expect("handler began")
    # As Ctrl-C and systemd do. Counted twice, it would skip the grace.
    os.killpg(supervisor.pid, signal.SIGTERM)
    until(lambda: any(map(is_gone, children)))
    (shell.directory / "go").touch()
    assert supervisor.wait(60) == 0
    assert info(shell, job).result == "released"
    assert all(map(is_gone, children))


def test_the_supervisor_passes_on_both_signals(shell):
    job = enqueue(shell, "wait_for", path="never")
    supervisor = shell.start("worker", "shop", "--processes", 1, "--grace", "10m")
    supervisor.expect("handler began")
    supervisor.terminate()
    supervisor.expect("stopping")
    assert supervisor.stop() == 0
    assert info(shell, job).state == "pending"


def test_a_user_s_file_does_not_hide_the_standard_library_from_processes(shell):
    for name in ("calendar", "decimal", "email", "numbers"):
        (shell.directory / f"{name}.py").write_text("raise SystemExit")
    with (shell.directory / "shop.py").open("a") as shop:
        shop.write("\nimport cattrs, cronsim, psycopg\n")
    supervisor = shell.start("worker", "shop", "--processes", 1)
    supervisor.expect(READY)
    assert supervisor.stop() == 0


def test_a_killed_supervisor_leaves_no_orphans(shell):
    supervisor = shell.start("worker", "shop", "--processes", 2)
    supervisor.expect(READY, 2)
    children = supervisor.children()
    supervisor.kill()
    until(lambda: all(map(is_gone, children)))
    assert supervisor.log.count("stopped") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shpo", "--processes", 3], "no module 'shpo'"),
        (["typo"], "typo.py, line 1"),
        (["json"], "has no tasks"),
        (["shop:srve"], "did you mean 'serve'"),
        (["shop:add"], "is a task"),
        (["shop", "json"], "json has no tasks"),
        (["shop:broken"], "KeyError: 'API_TOKEN'"),
        (["shop:undecorated"], "asynccontextmanager"),
    ],
)
def test_a_mistake_gets_one_line_and_creates_nothing(shell, arguments, message):
    (shell.directory / "typo.py").write_text("import no_such_library")
    [line] = shell.run("worker", *arguments, code=2).stderr.splitlines()
    assert message in line
    assert not os.path.exists(shell.url)


def test_a_list_of_queues_in_one_flag_is_refused(shell):
    assert "--queue a --queue b" in shell.run("worker", "shop", "--queue", "a,b", code=2).stderr


@pytest.mark.parametrize("wrong", ["host", "password", "database"])
def test_a_wrong_address_gets_one_line_without_the_password(shell, cluster, postgres_url, wrong):
    shell.url = {
        "host": with_port(postgres_url, free_port()),
        "password": postgres_url.replace(cluster.password, f"{cluster.password}x"),
        "database": f"{postgres_url}_missing",
    }[wrong]
    done = shell.run("worker", "shop", code=3)
    [line] = done.stderr.splitlines()
    assert "127.0.0.1" in line
    assert cluster.password not in line + done.stdout
