"""The example project in real processes: manage.py, its workers, and pytest-django."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import django
import pytest

from tests.support import postgres
from tests.support.command import Running, until
from tests.support.connections import is_postgres, sql
from tests.support.examples import EXAMPLES

INNER = Path(__file__).parent / "inner"


class Project:
    def __init__(self, directory, url):
        self.directory = shutil.copytree(EXAMPLES / "django_shop", directory / "project")
        # The project's database must win over this.
        self.environment = os.environ | {"ACTORS_DB": str(directory / "wrong.db")}
        self.environment.pop("PGDATABASE", None)
        self.url = url if is_postgres(url) else str(self.directory / "shop.db")
        if is_postgres(url):
            parts = urlsplit(url)
            self.environment["PGDATABASE"] = parts.path[1:]
            login = {"USER": parts.username, "PASSWORD": parts.password}
            self.configure(f"database.update({login}, HOST={parts.hostname!r}, PORT={parts.port})")

    def configure(self, line):
        with (self.directory / "settings.py").open("a") as settings:
            print(line, file=settings)

    def python(self, *arguments, code=0):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.directory,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=90,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def manage(self, *arguments, code=0):
        return self.python("manage.py", *arguments, code=code)

    def pytest(self, *paths):
        only_django = ["--disable-plugin-autoload", "-p", "pytest_django.plugin"]
        self.python("-m", "pytest", "-q", "--tb=short", *only_django, *paths)

    @contextlib.contextmanager
    def started(self, *arguments):
        command = [sys.executable, "manage.py", *arguments]
        log = self.directory / f"{arguments[0]}.log"
        with Running(command, log, cwd=self.directory, env=self.environment) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


def test_the_example_and_the_app_under_pytest_django(tmp_path, url):
    project = Project(tmp_path, url)
    shutil.copy(INNER / "checks_app.py", project.directory)
    shutil.copy(INNER / "checks_helpers.py", project.directory)
    project.pytest("shop/tests.py", "checks_app.py", "checks_helpers.py")


@pytest.mark.skipif(django.VERSION < (6, 0), reason="django.tasks came with Django 6")
def test_the_backend_for_django_tasks(tmp_path, url):
    project = Project(tmp_path, url)
    shop = project.directory / "shop"
    (shop / "tasks").mkdir()
    (shop / "tasks.py").rename(shop / "tasks" / "__init__.py")
    shutil.copy(INNER / "django_tasks.py", shop / "tasks" / "inner.py")
    shutil.copy(INNER / "django_tasks.py", shop / "elsewhere.py")
    shutil.copy(INNER / "checks_backend.py", project.directory)
    backend = {"BACKEND": "actors.integrations.django.Backend", "QUEUES": []}
    project.configure(f"TASKS = {{'default': {backend}}}")
    if not is_postgres(url):
        project.configure("database['TEST'] = {'NAME': 'test.db'}")
    project.pytest("checks_backend.py")


ORDER = """
from django.test import Client
Client(SERVER_NAME="localhost").post("/orders", {"email": "ada@example.com"})
"""


def test_manage_py_migrates_and_runs_workers_and_commands(tmp_path, sqlite_url):
    project = Project(tmp_path, sqlite_url)
    project.manage("migrate")
    project.manage("shell", "-c", ORDER)
    with project.started("actors", "worker", "--processes=2", "--settings=settings") as workers:
        workers.expect("with concurrency 10", 2)
        workers.expect("receipt for order 1 sent to ada@example.com")
        assert workers.stop() == 0
    project.manage(
        "actors", "schedules", "set", "stored", "0 8 * * *", "shop.tasks:count_unsent_receipts"
    )
    listed = json.loads(project.manage("actors", "schedules", "--json").stdout)
    assert ("stored", "Europe/Helsinki") in [(each["name"], each["tz"]) for each in listed]
    [job] = json.loads(project.manage("actors", "jobs", "--json").stdout)
    assert (job["task"], job["state"]) == ("shop.tasks.send_receipt", "completed")
    assert "settings" in project.manage("actors", "stats", "--db", "other.db", code=2).stderr
    assert "has ended" in project.manage("actors", "signal", str(job["id"]), "go", code=1).stderr
    assert "dashboard" in project.manage("actors", "--help").stdout


SET_UP = """
import contextlib, actors, cattrs
from actors.integrations.django import project_tasks

class Money:
    def __init__(self, cents):
        self.cents = cents

converter = cattrs.Converter()
converter.register_unstructure_hook(Money, lambda money: money.cents)
converter.register_structure_hook(Money, lambda cents, _: Money(cents))

@actors.task
def pay(amount: Money) -> None: ...

@contextlib.asynccontextmanager
async def serve(url):
    async with (
        actors.open_client(url) as client,
        actors.open_worker(client, project_tasks(), grace=7) as worker,
    ):
        [schedule] = await client.schedules()
        job = await (await client.enqueue(pay.bind(Money(5)))).info()
        print("opened", worker.concurrency, worker.lease, worker.grace, schedule.tz)
        print("stored", job.arguments, job.headers)
        yield worker
"""


def test_a_set_up_function_starts_from_the_settings(tmp_path, sqlite_url):
    project = Project(tmp_path, sqlite_url)
    project.configure("ACTORS['WORKER'] = {'lease': 20, 'grace': 5}")
    project.configure("ACTORS.update(CONVERTER='set_up.converter', HEADERS=lambda: {'a': 'b'})")
    (project.directory / "set_up.py").write_text(SET_UP)
    with project.started("actors", "worker", "set_up:serve") as worker:
        worker.expect("opened 20 20.0 7.0 Europe/Helsinki")
        worker.expect("stored {'amount': 5} {'a': 'b'}")
        assert worker.stop() == 0


@pytest.mark.long
def test_a_new_worker_waits_for_the_upgrade_and_migrate_says_why_it_cannot(tmp_path, url):
    from tests.compat.test_older_processes import old_worker  # It skips without git's history.

    project = Project(tmp_path, url)
    with (
        old_worker("0.2.0", project.url, tmp_path) as go_on,
        project.started("actors", "worker", "--max-jobs=100") as worker,
    ):
        worker.expect("waiting to upgrade")
        refusal = project.manage("migrate", code=1).stderr
        assert "older release are alive" in refusal and "Traceback" not in refusal
        assert go_on() == "stopped"
        worker.expect("is ready")
        project.manage("migrate")
        project.manage("shell", "-c", ORDER)
        worker.expect("receipt for order 1 sent")
        assert worker.stop() == 0


BACKEND_WITH_TOKENS = """
import pathlib
from django.db.backends.postgresql import base

class DatabaseWrapper(base.DatabaseWrapper):
    def get_connection_params(self):
        return super().get_connection_params() | {"password": pathlib.Path("token").read_text()}
"""


def test_jobs_in_every_place_outlive_a_new_password_and_dropped_connections(tmp_path, postgres_url):
    project, role = Project(tmp_path, postgres_url), f"tokens_{os.getpid()}"
    sql(postgres_url, f"CREATE ROLE {role} LOGIN SUPERUSER PASSWORD 'first'")
    (project.directory / "tokens").mkdir()
    (project.directory / "tokens" / "base.py").write_text(BACKEND_WITH_TOKENS)
    (project.directory / "token").write_text("first")
    project.configure(f"database.update(ENGINE='tokens', USER='{role}')")
    shutil.copy(INNER / "checks_connections.py", project.directory)
    project.pytest("checks_connections.py")


ORDERS_ROUND_A_RESTART = f"""
import pathlib, time, actors
from django.db import close_old_connections
from actors.integrations.django import enqueue
from shop.tasks import send_receipt
{ORDER}
while not pathlib.Path("restarted").exists():
    time.sleep(0.02)
try:
    enqueue(send_receipt.bind(1))
except actors.StoreError:
    close_old_connections()  # As at the end of a request.
{ORDER}
"""


@pytest.mark.long
def test_a_web_process_and_a_worker_outlive_a_restart_of_the_database(tmp_path, postgres_installed):
    with postgres.Cluster({"fsync": "off"}) as cluster:
        project = Project(tmp_path, cluster.create_database())
        project.configure("database['CONN_MAX_AGE'] = None")
        project.manage("migrate")
        with (
            project.started("actors", "worker", "--concurrency=1") as worker,
            project.started("shell", "-c", ORDERS_ROUND_A_RESTART) as web,
        ):
            completed = "SELECT count(*) FROM actors_jobs WHERE state = 'completed'"
            until(lambda: sql(project.url, completed) == [(1,)])
            cluster.restart()
            (project.directory / "restarted").touch()
            assert web.wait(60) == 0, web.log
            until(lambda: sql(project.url, completed) == [(2,)])
            assert worker.stop() == 0
        assert sql(project.url, "SELECT receipt_sent FROM shop_order") == [(True,), (True,)]
