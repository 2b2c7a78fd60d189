"""Child processes of whole programs: the command, a script and a Django project."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import actors
from tests.handlers import jobs
from tests.support.command import Shell, is_gone, until

SCRIPT = """
import dataclasses, logging, trio, actors

logging.basicConfig(format="%(name)s says %(message)s")

@dataclasses.dataclass
class Point:
    x: int

@actors.task(runs_in="process", retry=actors.Retry(attempts=1))
def shift(point: Point) -> Point:
    print("shifting")
    logging.warning("once")
    if point.x:
        return Point(point.x + 1)
    return actors.blocking.current_job().client.enqueue(shift.bind(Point(1))).result()

def main():
    print(actors.testing.blocking.run_job(shift.bind(Point(0))))
"""

DJANGO = """
import django, actors
from django.conf import settings

@actors.task(runs_in="process", retry=actors.Retry(attempts=1))
def database() -> str:
    from django.contrib.contenttypes.models import ContentType
    return ContentType.objects.db_manager().db + " " + settings.DATABASES["default"]["NAME"]

if __name__ == "__main__":
    {configure}
    django.setup()
    settings.DATABASES["default"]["NAME"] = "for_tests"
    print(actors.testing.blocking.run_job(database.bind()))
"""
SETTINGS = """
INSTALLED_APPS = ["django.contrib.contenttypes"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "real"}}
"""


def run_script(folder, text):
    (folder / "script.py").write_text(text)
    command = [sys.executable, "script.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


@pytest.fixture
def shell(tmp_path, sqlite_url, monkeypatch, request):
    path = [str(request.config.rootpath), os.environ.get("PYTHONPATH", "")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, path)))
    shell = Shell(tmp_path, sqlite_url)
    yield shell
    shell.close()


def start(shell, client, call):
    """A worker, its job, and that job's first progress."""
    job = client.enqueue(call)
    worker = shell.start("worker", "tests.handlers.jobs", "--job-processes", 1)
    return worker, job, until(lambda: job.info().progress)


def test_no_child_outlives_a_killed_worker(shell):
    with actors.blocking.open_client(shell.url) as client:
        worker, _, progress = start(shell, client, jobs.hold_the_gil.bind())
    [child] = worker.children()
    program = psutil.Process(progress.total)
    worker.kill()
    until(lambda: is_gone(child) and is_gone(program))


def test_ctrl_c_to_the_process_group_lets_a_job_finish(shell, tmp_path):
    with actors.blocking.open_client(shell.url) as client:
        worker, job, progress = start(shell, client, jobs.pid.bind(str(tmp_path / "gate")))
        os.killpg(worker.pid, signal.SIGINT)
        worker.expect("stopping, with 1 running")
        (tmp_path / "gate").touch()
        assert worker.wait(60) == 0
        assert job.result(timeout=0) == progress.done
    assert "Traceback" not in worker.log


def test_tasks_and_types_may_be_in_the_main_script(tmp_path):
    done = run_script(tmp_path, SCRIPT + 'if __name__ == "__main__":\n    main()')
    assert done.stdout.splitlines() == ["shifting", "shifting", "Point(x=2)"], done.stderr
    assert done.stderr.splitlines() == ["root says once"] * 2


def test_a_script_without_a_guard_is_told_to_add_one(tmp_path):
    done = run_script(tmp_path, SCRIPT + "main()")
    assert done.returncode == 1
    assert 'under `if __name__ == "__main__":`' in done.stderr


@pytest.mark.parametrize(
    "configure",
    [
        "import os; os.environ['DJANGO_SETTINGS_MODULE'] = 'conf'",
        "import conf; settings.configure(**{k: v for k, v in vars(conf).items() if k.isupper()})",
    ],
    ids=["module", "configure"],
)
def test_a_child_has_django_set_up_as_its_worker_has(tmp_path, configure):
    (tmp_path / "conf.py").write_text(SETTINGS)
    done = run_script(tmp_path, DJANGO.format(configure=configure))
    assert done.stdout == "default for_tests\n", done.stderr
