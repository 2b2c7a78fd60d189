"""run_enqueued, and the functions that need no client, in a plain TestCase."""

import threading
import warnings

import pytest
import trio
from django.core.management import call_command
from django.db import IntegrityError, connection, transaction
from django.test import TestCase
from django.views.debug import ExceptionReporter
from shop.models import Order

import actors
import actors.testing
from actors.integrations.django import (
    cancel,
    client,
    database_url,
    enqueue,
    find_jobs,
    job_info,
    signal,
)
from actors.integrations.django.testing import run_enqueued

pytestmark = pytest.mark.django_db


def emails():
    return list(Order.objects.order_by("id").values_list("email", flat=True))


@actors.task(rate_limit="1/h", max_concurrent=1)
def save(email: str) -> int:
    Order.objects.create(email=email)
    return Order.objects.count()


@actors.task(runs_in="process")
def count_in_process() -> int:
    return Order.objects.count()


@actors.task(runs_in="asyncio")
async def count_in_asyncio() -> int:
    return await Order.objects.acount()


@actors.task
async def count_in_trio() -> int:
    return await trio.to_thread.run_sync(Order.objects.count)


@actors.task
def fan_out() -> None:
    enqueue(save.bind("direct"))
    actors.blocking.current_job().client.enqueue(save.bind("by client").options(delay=86400))
    with transaction.atomic(durable=True):
        transaction.on_commit(lambda: enqueue(save.bind("on commit")))
    with transaction.atomic():
        enqueue(save.bind("rolled back"))
        transaction.set_rollback(True)


@actors.task(retry=actors.Retry(attempts=3, base=600))
def break_a_constraint() -> None:
    Order.objects.create(email=None)


@actors.task
def approve() -> int:
    job = actors.blocking.current_job()
    job.step("save", save, "asked")
    job.logger.info("waiting")
    return job.call("save it", save.bind(job.receive("answer", str)))


@actors.task
def for_ever() -> None:
    enqueue(for_ever.bind().options(delay=60))


@actors.task
def save_later(email: str) -> None:
    enqueue(save.bind(email))


@actors.task(runs_in="process")
def save_later_from_process(email: str) -> None:
    enqueue(save.bind(email))


@actors.task
def share_the_connection() -> None:
    job = actors.blocking.current_job()
    for number in range(100):  # Each of these is a transaction of the worker's, beside ours.
        threading.Thread(target=job.client.find).start()
        Order.objects.create(email=f"{number}@example.com")
        enqueue(save.bind("once").options(unique_key="once"))
    with transaction.atomic():
        job.client.enqueue(save.bind("joined"), connection=connection)
        job.complete_on(connection)


@actors.task
def step_inside_atomic() -> None:
    with transaction.atomic():
        actors.blocking.current_job().step("save", save, "rolled back")


class InAPlainTestCase(TestCase):
    def test_a_step_that_could_be_rolled_back_is_refused(self):
        dead = enqueue(step_inside_atomic.bind())
        with self.assertRaisesMessage(actors.JobFailed, "cannot be inside transaction.atomic()"):
            run_enqueued([step_inside_atomic])
        assert (job_info(dead).attempts, emails()) == (1, [])

    def test_every_place_sees_the_tests_rows(self):
        Order.objects.create(email="ada@example.com")
        counting = [count_in_process, count_in_asyncio, count_in_trio]
        ids = [enqueue(task.bind()) for task in counting]
        assert [(job.id, job.result) for job in run_enqueued(counting)] == [(x, 1) for x in ids]
        assert run_enqueued() == []

    def test_what_jobs_enqueue_runs_too(self):
        enqueue(fan_out.bind())
        run_enqueued([fan_out, save])
        assert emails() == ["direct", "on commit", "by client"]

    def test_a_dead_job_raises_and_the_test_goes_on(self):
        dead = enqueue(break_a_constraint.bind())
        enqueue(save.bind("beside it"))
        with self.assertRaises(actors.JobFailed) as raised:
            run_enqueued([break_a_constraint, save])
        assert isinstance(raised.exception.__cause__, IntegrityError)
        assert (job_info(dead).attempts, emails()) == (3, ["beside it"])


def test_a_workflow_waits_for_a_signal_that_joins_the_transaction():
    approve_id = enqueue(approve.bind())
    assert run_enqueued([approve, save]) == []
    with transaction.atomic():
        assert signal(approve_id, "answer", "no")
        transaction.set_rollback(True)
    assert signal(approve_id, "answer", "yes", unique_key="once")
    assert not signal(approve_id, "answer", "again", unique_key="once")
    assert run_enqueued([approve, save])[-1].result == 2
    assert emails() == ["asked", "yes"]


def test_a_handler_shares_the_connection_with_its_worker():
    first = enqueue(share_the_connection.bind())
    run_enqueued([share_the_connection, save])
    assert (job_info(first).attempts, emails()[100:]) == (1, ["once", "joined"])


def test_djangos_report_of_a_dead_job_has_its_stack(caplog):
    enqueue(break_a_constraint.bind())
    with pytest.raises(actors.JobFailed):
        run_enqueued([break_a_constraint])
    report = ExceptionReporter(None, *caplog.records[-1].exc_info, is_email=True)
    assert "Order.objects.create(email=None)" in report.get_traceback_text()


def test_a_cancel_joins_the_transaction():
    kept, dropped = enqueue(save.bind("kept")), enqueue(save.bind("dropped"))
    with transaction.atomic():
        assert cancel(kept)
        transaction.set_rollback(True)
    assert (cancel(job_info(dropped)), cancel(dropped)) == (True, False)
    for call in (lambda: cancel(10**9), lambda: signal(10**9, "go")):
        with pytest.raises(actors.JobNotFound):
            call()
    run_enqueued([save])
    assert emails() == ["kept"]


def test_no_job_is_pruned_while_time_is_skipped():
    @actors.task(retention=actors.Retention(keep=0, min_age=0))
    def brief() -> None: ...

    ids = [enqueue(brief.bind().options(delay=delay)) for delay in (0, 3600)]
    assert [job.id for job in run_enqueued([brief])] == ids


def test_what_would_never_end_or_never_run_is_named(monkeypatch):
    monkeypatch.setattr("actors.testing.on_connection._MOST_TRANSACTIONS", 300)
    enqueue(for_ever.bind())
    with pytest.raises(actors.ConfigError, match=r"not among the project's.*for_ever"):
        run_enqueued()
    assert len(run_enqueued([for_ever], skip_waits=False)) == 1
    with pytest.raises(actors.ConfigError, match="skip_waits=False"):
        run_enqueued([for_ever])


@pytest.mark.django_db(transaction=True)
def test_run_job_runs_what_djangos_enqueue_stores_or_says_that_it_has_not():
    with warnings.catch_warnings(action="error", category=UserWarning):
        actors.testing.blocking.run_job(save_later.bind("run"), [save])
    with pytest.warns(UserWarning, match=r"has not run the jobs of .*save"):
        actors.testing.blocking.run_job(save_later.bind("left"))
    assert (emails(), len(find_jobs(state="pending"))) == (["run"], 1)
    if connection.vendor == "postgresql":  # No child can reach SQLite's test database in memory.
        actors.testing.blocking.run_job(save_later_from_process.bind("from a child"), [save])
        assert emails() == ["run", "left", "from a child"]


def tenant():
    return {"tenant": "acme"}


@pytest.mark.django_db(transaction=True)
def test_a_client_and_enqueue_follow_the_settings(settings):
    settings.ACTORS = {"SCHEMA": 'our "jobs"', "HEADERS": f"{__name__}.tenant"}
    call_command("migrate")
    job_id = enqueue(save.bind("a"))
    assert job_info(job_id).headers == {"tenant": "acme"}
    if connection.vendor == "postgresql":
        with client() as opened, actors.blocking.open_client(str(database_url())) as by_text:
            assert opened.enqueue(save.bind("b")).info().headers == {"tenant": "acme"}
            assert by_text.job(job_id).cancel()
    call_command("flush", interactive=False)
