"""Helpers for tests that have no event loop."""

from collections.abc import Iterable
from typing import Any, TypeVar

import trio

from actors import testing
from actors.client.blocking import Client, finish
from actors.model.records import JobInfo
from actors.tasks.call import Call
from actors.tasks.task import AnyTask
from actors.testing.matching import find_match

__all__ = ["assert_enqueued", "run_job"]

R = TypeVar("R")


def run_job(call: Call[R], tasks: Iterable[AnyTask] = (), state: Iterable[object] = ()) -> R:
    """`actors.testing.run_job`, for a plain `def` test."""
    testing._check_style(None)
    return trio.run(testing.run_job, call, tasks, state)


def assert_enqueued(client: Client, call: Call[Any]) -> JobInfo:
    """`actors.testing.assert_enqueued`, for a blocking client."""
    return finish(find_match(client._async, call))
