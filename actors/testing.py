"""Helpers for users' tests: the real store and runtime, in memory and on trio's clock."""

import contextlib
import inspect
import json
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar

import cattrs

from actors.client.client import Client, run_client
from actors.client.options import Headers, check_headers, check_options
from actors.model import validation
from actors.model.errors import ConfigError, PayloadError
from actors.model.records import EventKind, JobInfo, moment
from actors.model.states import State
from actors.model.work import Placement
from actors.store.drivers.memory import MemoryDriver
from actors.store.sql.dialects import Operation
from actors.store.store import open_store
from actors.store.transaction import Transaction
from actors.tasks.call import Call, not_a_call, prepare
from actors.tasks.codec import Codec
from actors.tasks.task import AnyTask
from actors.worker.settings import index_tasks
from actors.worker.worker import open_worker

__all__ = ["assert_enqueued", "open_test_client", "run_job"]

R = TypeVar("R")

_ENDS = (EventKind.COMPLETED, EventKind.DEAD, EventKind.CANCELLED)
# What `JobInfo` leaves out. Its `run_at` moves with each retry, and `scheduled_for` does not.
_OPTIONS = """
    SELECT timeout, fail_fast, created_at, coalesce(scheduled_for, created_at), expires_at
    FROM actors_jobs WHERE id = :id"""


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
    start = time.time() if now is None else validation.instant("now", now)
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
    if not isinstance(call, Call):
        raise not_a_call("the first argument", call)
    known = index_tasks([call.task, *tasks])
    async with (
        open_test_client() as client,
        open_worker(client, known.values(), state=state, grace=0),
        client.events(buffer=validation.MAX_COUNT) as events,
    ):
        job = await client.enqueue(call)
        async for event in events:
            if event.job_id == job.id and event.kind in _ENDS:
                break
            if event.kind == EventKind.ENQUEUED and event.task not in known:
                assert event.job_id
                if (await client.job(event.job_id).info()).parent_id:
                    raise ConfigError(f"a child's task is not in tasks: {event.task!r}")
        return await job.result()


async def assert_enqueued(client: Client, call: Call[Any]) -> JobInfo:
    """The newest job that matches the call and is not cancelled.

    The task, arguments, queue, priority, keys, `timeout` and `fail_fast` are always compared;
    `delay`, `run_at` and `expires_in` if the call has them. Raises `AssertionError`, which shows
    how the task's jobs differ, if there is no match.
    """
    [(place, text, _)] = prepare([call.options(depends_on=())], client._codec)
    defaults = _defaults(call.task, client._codec)
    wanted = {
        "arguments": defaults | json.loads(text),
        "queue": place.queue,
        "priority": -place.rank,
        "key": place.key or None,
        "unique_key": place.unique_key,
        "timeout": place.timeout,
        "fail_fast": bool(place.fail_fast),
        "cancelled": False,
    }
    times = {"delay": place.delay, "run_at": moment(place.run_at), "expires_in": place.expires_in}
    wanted |= {name: value for name, value in times.items() if value is not None}
    misses = []
    for job in await client.find(task=call.task, limit=validation.MAX_COUNT):
        found = {name: getattr(job, name) for name in ("queue", "priority", "key", "unique_key")}
        found |= {"arguments": defaults | job.arguments, "cancelled": job.state is State.CANCELLED}
        found |= await client._store.read(_stored_options, job.id, place)
        wrong = [f"{x} is {found[x]!r}, not {wanted[x]!r}" for x in wanted if found[x] != wanted[x]]
        if not wrong:
            return job
        misses.append(f"job {job.id}: {'; '.join(wrong)}")
    raise AssertionError("\n".join([f"no job matches {call!r}", *misses[:10]]))


def _defaults(task: AnyTask, codec: Codec) -> dict[str, Any]:
    """The defaults of the task's parameters, as they would be stored if a call spelt them out."""
    defaults: dict[str, Any] = {}
    for name, parameter in inspect.signature(task.function).parameters.items():
        if parameter.default is not parameter.empty:
            with contextlib.suppress(PayloadError):  # Then no call can spell it out.
                defaults |= json.loads(task.parameters.write({name: parameter.default}, codec))
    return defaults


def _stored_options(tx: Transaction, job_id: int, asked: Placement) -> Operation[dict[str, Any]]:
    [(timeout, fail_fast, created, start, expiry)] = yield _OPTIONS, {"id": job_id}
    # A replacement restarts these spans, at a moment that is not stored.
    latest = tx.now if asked.replace else created

    def span(end: float, seconds: float | None) -> float:
        if seconds is not None and created + seconds <= end <= latest + seconds:
            return seconds
        return round(float(end - created), 6)

    return {
        "timeout": timeout,
        "fail_fast": bool(fail_fast),
        "delay": span(start, asked.delay),
        "run_at": moment(start),
        "expires_in": expiry and span(expiry, asked.expires_in),
    }
