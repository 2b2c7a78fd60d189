"""The backend for django.tasks, under pytest-django, with a worker in the test's process."""

import asyncio
import json
import sys
from datetime import datetime, timedelta

import pytest
import trio
from django.db import connection, transaction
from django.tasks import TaskResultStatus, default_task_backend, signals, task
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.utils import timezone
from shop import elsewhere
from shop.models import Order
from shop.tasks import inner as tasks
from shop.tasks import send_receipt

import actors
from actors.integrations.django import database_url, enqueue, find_jobs, job_info, project_tasks
from actors.integrations.django.testing import run_enqueued

pytestmark = pytest.mark.django_db(transaction=True)


def run_jobs(**options):
    url, served = database_url(), project_tasks()

    async def main():
        async with actors.open_client(url) as client, actors.open_worker(client, served, **options):
            await client.wait_idle()

    trio.run(main)


@pytest.fixture
def heard():
    events = []

    def listen(signal, task_result, **_):
        events.append((task_result.task.name, task_result.status))

    for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
        signal.connect(listen)
    yield events


@pytest.mark.parametrize("module", [tasks, elsewhere])
def test_results_errors_and_signals(module, heard):
    Order.objects.create(email="ada@example.com")
    added, declined = module.add.enqueue(2, b=3), module.decline.enqueue()
    counted = asyncio.run(module.count_orders.aenqueue())
    assert (added.status, added.attempts, added.args, added.kwargs) == ("READY", 0, [2], {"b": 3})
    assert module.add.get_result(added.id) == added
    run_jobs()
    for result in (added, declined, counted):
        result.refresh()
        assert result.enqueued_at <= result.started_at <= result.finished_at
        assert result.attempts == 1
        statuses = [status for name, status in heard if name == result.task.name]
        assert statuses == ["READY", "RUNNING", result.status]
    assert (added.return_value, counted.return_value) == ([5], 1)
    [error] = declined.errors
    assert (declined.status, error.exception_class) == ("FAILED", module.Declined)
    assert error.traceback.endswith("Declined: no funds\n")
    name = "shop.tasks.inner.add" if module is tasks else "django.tasks"
    assert job_info(int(added.id)).task == name


def test_a_task_is_enqueued_in_the_current_transaction():
    with transaction.atomic():
        result = tasks.add.enqueue(1)
        result.refresh()
        transaction.set_rollback(True)
    with pytest.raises(TaskResultDoesNotExist):
        result.refresh()


def test_priority_and_run_after():
    soon = timezone.now() + timedelta(seconds=0.5)
    late = tasks.save.using(priority=100, run_after=soon, queue_name="default").enqueue("late")
    for priority in (-100, 50, 0):
        tasks.save.using(priority=priority).enqueue(str(priority))
    run_jobs(concurrency=1)
    emails = Order.objects.exclude(email="late").order_by("id").values_list("email", flat=True)
    assert list(emails) == ["50", "0", "-100"]
    stored = tasks.save.get_result(late.id)
    assert stored.task == late.task
    assert stored.started_at >= soon


def test_naive_times_where_time_zones_are_off(settings):
    settings.USE_TZ = False
    result = tasks.add.using(run_after=datetime.now()).enqueue(1)
    run_jobs()
    result.refresh()
    assert result.task.run_after <= result.finished_at <= datetime.now()


def test_options_give_retries_and_timeouts(settings, heard):
    options = {
        "shop.elsewhere.second_time_lucky": {"retry": actors.Retry(attempts=2, base=0)},
        "shop.tasks.inner.hang": {"timeout": 0.05},
    }
    settings.ACTORS = {"TASK_OPTIONS": options}
    lucky, hung = elsewhere.second_time_lucky.using(priority=7).enqueue(), tasks.hang.enqueue()
    run_jobs()
    lucky.refresh()
    assert (lucky.return_value, lucky.attempts) == ([lucky.id, "RUNNING", 7, 1], 2)
    assert ("second_time_lucky", TaskResultStatus.FAILED) not in heard
    hung.refresh()
    assert (hung.status, hung.errors[0].exception_class) == ("FAILED", TimeoutError)
    assert ("hang", TaskResultStatus.FAILED) in heard


@pytest.mark.parametrize("leaving", [tasks.leave, tasks.leave_async])
def test_system_exit_is_a_failure_like_any_other(leaving, heard):
    result = leaving.enqueue()
    run_jobs()
    result.refresh()
    assert result.errors[0].exception_class is SystemExit
    assert result.errors[0].traceback.endswith("SystemExit: it failed\n")
    assert heard[-1] == (leaving.name, TaskResultStatus.FAILED)


@pytest.mark.django_db
def test_run_enqueued_runs_both_kinds_of_task_in_the_tests_transaction():
    tasks.save.using(queue_name="default").enqueue("ada@example.com")
    counted = tasks.count_orders.enqueue()
    assert len(run_enqueued()) == 2
    counted.refresh()
    assert counted.return_value == 1


def test_a_row_of_the_inbox_runs_a_task_by_its_path_and_chooses_no_other_code():
    origin = {"path": "this.s", "backend": "default", "queue_name": "default", "priority": 0}
    origin |= {"run_after": None, "enqueued_at": "2030-01-01T00:00:00+00:00"}
    stored_form = json.dumps({"args": [], "kwargs": {}, "origin": origin})
    rows = [(tasks.add.module_path, '{"a": 2}')]
    rows += [(name, stored_form) for name in (tasks.add.module_path, "django.tasks")]
    with connection.cursor() as cursor:
        cursor.executemany("INSERT INTO actors_inbox (task, arguments) VALUES (%s, %s)", rows)
    run_jobs()
    *refused, good = find_jobs()
    assert tasks.add.get_result(str(good.id)).return_value == [3]
    assert [(job.state, job.attempts) for job in refused] == [("dead", 0)] * 2
    assert not any("origin" in job.arguments for job in refused)
    assert "this" not in sys.modules


def undecorated():
    pass


def test_what_cannot_work_is_refused():
    with pytest.raises(TypeError, match="Unsupported type"):
        tasks.add.enqueue(timezone.now())
    with pytest.raises(InvalidTask, match="put @task directly"):
        task(undecorated).enqueue()
    assert find_jobs() == []
    for unknown in ("abc", "", "-1", "9" * 30, "123456", str(enqueue(send_receipt.bind(1)))):
        with pytest.raises(TaskResultDoesNotExist):
            default_task_backend.get_result(unknown)
    with pytest.raises(TaskResultMismatch):
        tasks.decline.get_result(tasks.add.enqueue(1).id)
