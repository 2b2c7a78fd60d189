"""Helpers for users' tests: the real store and runtime, in memory and on trio's clock."""

import contextlib
import json
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar

import cattrs

from actors.client.client import Client, run_client
from actors.client.options import Headers, check_headers, check_options
from actors.rules import values
from actors.rules.errors import ConfigError
from actors.rules.records import EventKind, JobInfo
from actors.store.memory import MemoryDriver
from actors.store.store import open_store
from actors.tasks.call import Call, prepare
from actors.tasks.task import AnyTask
from actors.worker import open_worker

__all__ = ["assert_enqueued", "open_test_client", "run_job"]

R = TypeVar("R")

_ENDS = (EventKind.COMPLETED, EventKind.DEAD, EventKind.CANCELLED)


@contextlib.asynccontextmanager
async def open_test_client(
    now: datetime | None = None,
    *,
    converter: cattrs.Converter | None = None,
    max_pending: Mapping[str, int] | None = None,
    headers: Headers | None = None,
) -> AsyncIterator[Client]:
    """A client on an empty store whose time starts at `now` and follows trio's clock."""
    codec, max_pending = check_options(converter, max_pending)
    check_headers(headers)
    start = time.time() if now is None else values.instant("now", now)
    with contextlib.closing(MemoryDriver(start)) as driver:
        async with (
            open_store(driver, solitary=True) as store,
            run_client(Client(store, None, codec, max_pending, headers)) as client,
        ):
            yield client


async def run_job(call: Call[R], tasks: Iterable[AnyTask] = (), state: Iterable[object] = ()) -> R:
    """Run one job and return its result. `tasks` are those of its children.

    Retries wait as their policy says, so use an autojumping clock for a job that may fail.
    """
    known = [call.task, *tasks]
    names = {task.name for task in known}
    async with (
        open_test_client() as client,
        open_worker(client, known, state=state, grace=0),
        client.events(buffer=values.MAX_COUNT) as events,
    ):
        job = await client.enqueue(call)
        async for event in events:
            if event.job_id == job.id and event.kind in _ENDS:
                break
            if event.kind == EventKind.ENQUEUED and event.task not in names:
                assert event.job_id
                if (await client.job(event.job_id).info()).parent_id:
                    raise ConfigError(f"a child's task is not in tasks: {event.task!r}")
        return await job.result()


async def assert_enqueued(client: Client, call: Call[Any]) -> JobInfo:
    """The newest job with the call's task, arguments, queue, priority and keys.

    Raises `AssertionError`, which shows the task's jobs, if there is none.
    """
    [(place, arguments, _)] = prepare([call.options(depends_on=())], client._codec)
    wanted = json.loads(arguments), place.queue, -place.rank, place.key or None, place.unique_key
    found = []
    for job in await client.find(task=call.task, limit=values.MAX_COUNT):
        found.append((job.arguments, job.queue, job.priority, job.key, job.unique_key))
        if found[-1] == wanted:
            return job
    raise AssertionError(
        f"no job of {call.task.name} has (arguments, queue, priority, key, unique_key) = {wanted}; "
        f"its newest have {found[:10]}"
    )
