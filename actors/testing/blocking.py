"""Helpers for tests that have no event loop."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, TypeVar

import cattrs
import trio

from actors import testing
from actors.client.blocking import Client, finish
from actors.client.links.background import HubThread
from actors.client.links.blocking import BorrowingLink
from actors.client.options import Headers, check_options
from actors.model import validation
from actors.model.records import JobInfo
from actors.tasks.task import AnyTask, Call
from actors.testing import skipping
from actors.testing.matching import find_match

__all__ = ["VirtualClient", "assert_enqueued", "open_test_client", "run_job"]

R = TypeVar("R")


class VirtualClient(Client):
    """Made by `open_test_client`."""

    def advance(self, duration: validation.Duration) -> None:
        """Skip this much time, and wait until the workers have done all that fell due in it."""
        seconds = validation.seconds("duration", duration)
        finish(self._link.run(functools.partial(skipping.advance, seconds)))


@contextlib.contextmanager
def open_test_client(
    now: datetime | None = None,
    *,
    converter: cattrs.Converter | None = None,
    max_pending: Mapping[str, int] | None = None,
    headers: Headers | None = None,
) -> Iterator[VirtualClient]:
    """A client on an empty store whose time starts at `now`.

    While the test waits for a job and no handler is at work, time skips to whatever is due next.
    """
    options = check_options(converter, max_pending, headers)
    thread = HubThread(skipping.skipping_driver(now), create=True)
    try:
        yield VirtualClient(BorrowingLink(thread.opened.result()), options)
    finally:
        thread.stop()
        thread.ended.result()


def run_job(
    call: Call[R],
    tasks: Iterable[AnyTask] = (),
    state: Iterable[object] = (),
    *,
    signals: Iterable[tuple[str, Any]] = (),
) -> R:
    """`actors.testing.run_job`, for a plain `def` test."""
    testing._check_style(None)
    return trio.run(lambda: testing.run_job(call, tasks, state, signals=signals))


def assert_enqueued(client: Client, call: Call[Any]) -> JobInfo:
    """`actors.testing.assert_enqueued`, for a blocking client."""
    return finish(find_match(client._async, call))
