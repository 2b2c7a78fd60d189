"""Enqueueing and reading jobs on Django's own connection, and so in its current transaction."""

from collections.abc import Iterable
from typing import Any, Unpack

import actors
import actors.blocking
from actors.client.filters import Filters
from actors.client.on_connection import (
    cancel_on,
    find_on,
    info_on,
    list_calls,
    signal_on,
)
from actors.client.waiting import on_stored_elsewhere
from actors.integrations.django.config import database_url, read_config


def enqueue(call: actors.Call[Any]) -> int:
    """Store a call, and return its job's id. Inside `atomic()`, it exists once that commits."""
    return enqueue_many([call])[0]


def enqueue_many(calls: Iterable[actors.Call[Any]]) -> list[int]:
    """Store all of the calls or none, and return their ids."""
    config = read_config()
    calls = list_calls(calls)
    ids = actors.enqueue_on(
        config.connection, calls, config.converter, config.schema, config.headers
    )
    if tell_run_job := on_stored_elsewhere.get(None):
        from actors.integrations.django.testing import run_for_run_job

        tell_run_job(run_for_run_job, {call.task.name for call in calls})
    return ids


def cancel(id: int) -> bool:
    """Cancel the job and its descendants. False if its end was already decided."""
    config = read_config()
    return cancel_on(config.connection, config.schema, id)


def signal(id: int, name: str, value: Any = None, unique_key: str | None = None) -> bool:
    """Send a value for the job to `receive`. False if it has ended, or has had this key before."""
    config = read_config()
    return signal_on(
        config.connection, config.schema, config.converter, id, name, value, unique_key
    )


def client() -> actors.blocking.Client:
    """A new client with the project's settings. It has connections and transactions of its own."""
    config = read_config()
    return actors.blocking.open_client(
        database_url(), converter=config.converter, create=False, headers=config.headers
    )


def job_info(id: int) -> actors.JobInfo:
    """The job's state, progress and result. Raises `JobNotFound`."""
    config = read_config()
    return info_on(config.connection, config.schema, id)


def find_jobs(
    *, limit: int = 100, before: int | None = None, **filters: Unpack[Filters]
) -> list[actors.JobInfo]:
    """The newest matching jobs, as `Client.find` gives them."""
    config = read_config()
    return find_on(config.connection, config.schema, filters, limit, before)
