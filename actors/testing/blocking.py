"""Helpers for tests that have no event loop."""

from collections.abc import Iterable
from typing import TypeVar

import trio

from actors import testing
from actors.tasks.call import Call
from actors.tasks.task import AnyTask

__all__ = ["run_job"]

R = TypeVar("R")


def run_job(call: Call[R], tasks: Iterable[AnyTask] = (), state: Iterable[object] = ()) -> R:
    """`actors.testing.run_job`, for a plain `def` test."""
    testing._check_style(None)
    return trio.run(testing.run_job, call, tasks, state)
