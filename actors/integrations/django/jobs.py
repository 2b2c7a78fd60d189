"""Enqueueing and reading jobs on Django's own connection, and so in its current transaction."""

from collections.abc import Iterable
from typing import Any, Unpack

import actors
from actors.client.filters import Filters
from actors.client.on_connection import find_on, info_on
from actors.integrations.django.config import read_config


def enqueue(call: actors.Call[Any]) -> int:
    """Store a call, and return its job's id. Inside `atomic()`, it exists once that commits."""
    return enqueue_many([call])[0]


def enqueue_many(calls: Iterable[actors.Call[Any]]) -> list[int]:
    """Store all of the calls or none, and return their ids."""
    config = read_config()
    return actors.enqueue_on(config.connection, calls, config.converter, config.schema)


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
