"""Django's connection and the app, under pytest-django."""

import io
import json

import pytest
from django.core import checks
from django.core.management import call_command
from django.db import IntegrityError, connection, connections, transaction
from shop.models import Order
from shop.tasks import send_receipt

import actors
from actors.integrations.django import database_url, enqueue, find_jobs, job_info

flushing = pytest.mark.django_db(transaction=True)


@flushing
@pytest.mark.parametrize("held", [lambda: connection, lambda: connections["default"]])
def test_jobs_follow_atomic_blocks_and_none_is_left_from_the_last_test(held):
    connection.close()
    with transaction.atomic():
        outer = actors.enqueue_on(held(), [send_receipt.bind(1)])
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            actors.enqueue_on(held(), [send_receipt.bind(2)])
            raise ZeroDivisionError
    with transaction.atomic():
        actors.enqueue_on(held(), [send_receipt.bind(3)])
        transaction.set_rollback(True)
    connection.close()
    alone = actors.enqueue_on(held(), [send_receipt.bind(4)])
    connection.close()
    assert [job.id for job in find_jobs()] == alone + outer


@pytest.mark.django_db
def test_a_broken_atomic_block_is_told_to_roll_back():
    with transaction.atomic():
        with pytest.raises(IntegrityError):
            Order.objects.create(email=None)
        with pytest.raises(actors.StoreError, match="already failed"):
            enqueue(send_receipt.bind(1))


@flushing
def test_flush_deletes_jobs_only_when_it_is_confirmed(monkeypatch):
    first = enqueue(send_receipt.bind(1))
    for answer, left in [("no", 1), ("yes", 0)]:
        monkeypatch.setattr("builtins.input", lambda question, answer=answer: answer)
        call_command("flush")
        assert len(find_jobs()) == left
    with pytest.raises(actors.JobNotFound):
        job_info(first)
    assert enqueue(send_receipt.bind(1)) > first


@flushing
def test_commands_use_the_test_database():
    if connection.vendor == "sqlite":
        with pytest.raises(actors.ConfigError, match='add "TEST"'):
            database_url()
        return
    job_id = enqueue(send_receipt.bind(1))
    call_command("actors", "show", job_id, "--json", stdout=(output := io.StringIO()))
    assert json.loads(output.getvalue())["arguments"] == {"order_id": 1}


@flushing
def test_migrate_follows_the_schema(settings):
    settings.ACTORS = {"SCHEMA": "100% jobs"}
    call_command("migrate")
    job_id = enqueue(send_receipt.bind(1))
    assert job_info(job_id).state == "pending"
    settings.ACTORS = {}
    assert bool(find_jobs()) == (connection.vendor == "sqlite")  # SQLite has no schemas.


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("default", "must be a dict"),
        ({"database": "default"}, "it takes DATABASE"),
        ({"DATABASE": "jobs"}, "one of default"),
        ({"WORKER": 10}, '{"concurrency": 10}'),
        ({"TASK_OPTIONS": {"timeout": 5}}, "shop.tasks.send"),
    ],
)
def test_a_bad_setting_fails_the_checks(settings, setting, advice):
    assert checks.run_checks() == []
    settings.ACTORS = setting
    [error] = checks.run_checks()
    assert advice in error.msg
