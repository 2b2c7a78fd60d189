"""Helpers for users' tests: the real store and runtime, in memory and on trio's clock."""

import contextlib
import json
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar

import cattrs

from actors.client.client import Client, check_options, run_client
from actors.rules import values
from actors.rules.records import JobInfo
from actors.store.memory import MemoryDriver
from actors.store.store import open_store
from actors.tasks.call import Call, prepare
from actors.tasks.task import AnyTask
from actors.worker import open_worker

__all__ = ["assert_enqueued", "open_test_client", "run_job"]

R = TypeVar("R")


@contextlib.asynccontextmanager
async def open_test_client(
    now: datetime | None = None,
    *,
    converter: cattrs.Converter | None = None,
    max_pending: Mapping[str, int] | None = None,
) -> AsyncIterator[Client]:
    """A client on an empty store whose time starts at `now` and follows trio's clock."""
    codec, max_pending = check_options(converter, max_pending)
    start = time.time() if now is None else values.instant("now", now)
    with contextlib.closing(MemoryDriver(start)) as driver:
        async with (
            open_store(driver, solitary=True) as store,
            run_client(Client(store, None, codec, max_pending, None)) as client,
        ):
            yield client


async def run_job(call: Call[R], tasks: Iterable[AnyTask] = (), state: Iterable[object] = ()) -> R:
    """Run one job and return its result. `tasks` are those of its children.

    Retries wait as their policy says, so use an autojumping clock for a job that may fail.
    """
    async with (
        open_test_client() as client,
        open_worker(client, [call.task, *tasks], state=state, grace=0),
    ):
        job = await client.enqueue(call)
        return await job.result()


async def assert_enqueued(client: Client, call: Call[Any]) -> JobInfo:
    """The newest job with the call's task and arguments. Raises `AssertionError` if none has."""
    [(placement, arguments, _)] = prepare([call.options(depends_on=())], client._codec)
    jobs = await client.find(task=call.task, key=placement.key or None, limit=values.MAX_COUNT)
    for job in jobs:
        if job.arguments == json.loads(arguments):
            return job
    others = [job.arguments for job in jobs[:10]]
    raise AssertionError(
        f"no job of {call.task.name} has the arguments {arguments}; found {others}"
    )
