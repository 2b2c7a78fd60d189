"""Helpers for users' tests: the real store and runtime, in memory and on trio's clock."""

import contextlib
import importlib
import math
import warnings
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

import cattrs
import trio
import trio.testing

from actors.client.client import Client, run_client
from actors.client.links.link import running_library
from actors.client.options import Headers, check_options
from actors.client.waiting import on_stored_elsewhere
from actors.model import validation
from actors.model.errors import ConfigError, JobFailed
from actors.model.records import EventKind, JobInfo
from actors.model.states import State
from actors.model.steps import signals_of
from actors.store import timers
from actors.store.claim.awaited import find_needed
from actors.store.claim.by_id import Unfinished, read_unfinished
from actors.store.claim.ordered_keys import find_turns
from actors.store.concurrency import unwrapped_nursery
from actors.store.drivers.memory import MemoryDriver, VirtualClock
from actors.store.limits.policies import Policies
from actors.store.limits.reading import read_policies
from actors.store.sql.operation import Operation
from actors.store.store import open_store
from actors.store.transaction import Transaction
from actors.tasks.prepare import not_a_call
from actors.tasks.task import AnyTask, Call
from actors.testing import skipping
from actors.testing.handler_errors import HandlerErrors
from actors.testing.matching import find_match
from actors.testing.signals import Signals
from actors.worker.hosted import is_idle
from actors.worker.settings import index_tasks
from actors.worker.worker import Worker, open_worker

__all__ = ["assert_enqueued", "open_test_client", "run_job"]

if TYPE_CHECKING:
    from actors.testing import aio as aio
    from actors.testing import blocking as blocking
else:

    def __getattr__(name):
        if name in ("aio", "blocking"):
            return importlib.import_module(f"actors.testing.{name}")
        raise AttributeError(f"module 'actors.testing' has no attribute {name!r}")


R = TypeVar("R")

_SPELLINGS = {
    "trio": "under trio, write `await actors.testing.run_job(...)`",
    "asyncio": "under asyncio, write `await actors.testing.aio.run_job(...)`",
    None: "with no event loop, write `actors.testing.blocking.run_job(...)`",
}

_ENDS = (EventKind.COMPLETED, EventKind.DEAD, EventKind.CANCELLED)
_AWAITED_RECEIVES = """
    SELECT name FROM actors_steps WHERE state = 'awaited' AND kind = 'receive'
        AND (SELECT finished_at IS NULL FROM actors_jobs WHERE id = :id)"""
_ACTIVE = """
    SELECT id, task, key, state FROM actors_jobs WHERE state IN ('pending', 'running')"""
_TASKS_TO_RUN = "SELECT task FROM actors_counts GROUP BY task HAVING sum(pending + running) > 0"


@contextlib.asynccontextmanager
async def open_test_client(
    now: datetime | None = None,
    *,
    converter: cattrs.Converter | None = None,
    max_pending: Mapping[str, int] | None = None,
    headers: Headers | None = None,
) -> AsyncIterator[Client]:
    """A client on an empty store whose time starts at `now` and follows trio's clock."""
    if running_library() != "trio":
        raise ConfigError(
            "this test client is for trio; in another kind of test, use "
            "actors.testing.aio.open_test_client or actors.testing.blocking.open_test_client"
        )
    options = check_options(converter, max_pending, headers)
    start = skipping.start_of(now)
    with contextlib.closing(MemoryDriver(start, VirtualClock(start))) as driver:
        async with (
            open_store(driver) as store,
            run_client(Client(store, options)) as client,
        ):
            yield client


async def run_job(
    call: Call[R],
    tasks: Iterable[AnyTask] = (),
    state: Iterable[object] = (),
    *,
    signals: Iterable[tuple[str, Any]] = (),
) -> R:
    """Run one job and return its result. `tasks` are those of the jobs that it spawns or awaits.

    It never waits on the real clock for a retry, a delay, a sleep or a limit. If the job ends
    dead, the `JobFailed` has the handler's own exception as its cause. Each of the `signals`, a
    name and a value, is sent when a job next waits for that name.
    """
    _check_style("trio")
    if not isinstance(call, Call):
        raise not_a_call("the first argument", call)
    known, errors = index_tasks([call.task, *tasks]), HandlerErrors()
    strict = {name for name, task in known.items() if task.policy.ordered == "strict"}
    async with (
        _running_jobs_of_frameworks(known, state := tuple(state)),
        open_test_client() as client,
        open_worker(
            client, known.values(), state=state, grace=0, processes=1, middleware=[errors.keep]
        ) as worker,
        client.events(buffer=validation.MAX_COUNT) as events,
        unwrapped_nursery() as nursery,
    ):
        nursery.start_soon((to_send := Signals(client, signals)).keep_delivering)
        job = await client.enqueue(call)
        if not isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock):
            nursery.start_soon(_skip_waits, client, worker)
        dead: list[int] = []
        is_watching = is_watching_keys = has_waited = False
        async for event in events:
            if event.job_id is None:  # A pause, say, which is about no one job.
                continue
            if event.kind == EventKind.DEAD:
                dead.append(event.job_id)
            if event.job_id == job.id and event.kind in _ENDS:
                break
            if event.kind == EventKind.DEAD and event.task in strict and not is_watching_keys:
                is_watching_keys = True
                nursery.start_soon(_refuse_dead_keys, client, worker, job.id, known)
            has_waited |= event.kind == EventKind.WAITING
            if has_waited and event.kind in (EventKind.WAITING, *_ENDS):
                await _refuse_hopeless_receives(client, job.id, known, to_send)
            if event.kind == EventKind.ENQUEUED and event.task not in known:
                unserved = await client.job(event.job_id).info()
                if unserved.parent_id:
                    raise ConfigError(f"a child's task is not in tasks: {event.task!r}")
                if not is_watching:
                    is_watching = True
                    nursery.start_soon(_refuse_hopeless_waits, client, worker, job.id, known)
        try:
            result = await job.result()
        except JobFailed as failure:
            raise failure from errors.explain(failure, dead)
        nursery.cancel_scope.cancel()
    return result


@contextlib.asynccontextmanager
async def _running_jobs_of_frameworks(
    known: Mapping[str, AnyTask], state: Iterable[object]
) -> AsyncIterator[None]:
    """Django's `enqueue` stores in the project's database, and so those jobs are run there."""
    stored: dict[Callable[..., None], set[str]] = {}
    token = on_stored_elsewhere.set(lambda run, names: stored.setdefault(run, set()).update(names))
    try:
        yield
    finally:
        on_stored_elsewhere.reset(token)
    for run, names in stored.items():
        if left := names - known.keys():
            warnings.warn(
                f"run_job has not run the jobs of {', '.join(sorted(left))} that were stored in "
                "the project's database; add the task to tasks, or use "
                "actors.integrations.django.testing.run_enqueued()",
                stacklevel=1,
            )
        if names & known.keys():
            await trio.to_thread.run_sync(run, known.values(), state)


def _check_style(library: str | None) -> None:
    if (running := running_library()) != library:
        advice = _SPELLINGS.get(running, _SPELLINGS[None])
        raise ConfigError(f"this run_job is for another kind of test; {advice}")


async def _skip_waits(client: Client, worker: Worker) -> None:
    clock = client._store.clock
    assert isinstance(clock, VirtualClock)
    with clock.running_worker(lambda: is_idle(worker)):
        await skipping.skip_while(clock)


async def _refuse_hopeless_waits(
    client: Client, worker: Worker, job_id: int, known: Collection[str]
) -> None:
    """A handler may enqueue a job of any task, but nothing can wait for one that is not served."""
    slots, pause = worker._runtime.scheduler.slots, 0.001
    while True:
        awaited = {job_id}.union(*slots.waits().awaited.values())
        needed = await client._store.read(_find_needed, awaited)
        if missing := {job.task for jobs in needed.values() for job in jobs}.difference(known):
            raise ConfigError(f"an awaited job's task is not in tasks: {min(missing)!r}")
        await trio.sleep(pause := 2 * pause)  # So that a day of virtual time takes few looks.


async def _refuse_dead_keys(
    client: Client, worker: Worker, job_id: int, known: Mapping[str, AnyTask]
) -> None:
    """A dead job holds a strictly ordered key until someone replays it, and here nobody will."""
    slots, pause = worker._runtime.scheduler.slots, 0.001
    while True:
        await trio.sleep(pause := 2 * pause)
        if held := await client._store.read(_find_dead_key, job_id, slots.waits().awaited, known):
            dead = await client.job(held).info()
            raise ConfigError(
                f"the job can never end: job {dead.id} ({dead.task}) is dead, by "
                f"{dead.errors[-1].type}: {dead.errors[-1].message}, and under "
                f'ordered="strict" it holds up the other jobs of key {dead.key!r}; to replay or '
                "purge it, use open_test_client() and open_worker()"
            )


def _find_dead_key(
    tx: Transaction, job_id: int, waits: Mapping[int, Sequence[int]], known: Mapping[str, AnyTask]
) -> Operation[int | None]:
    """A dead job that others are ordered behind, if nothing else is left to happen."""
    awaited = {job_id}.union(*waits.values())
    if len((yield from read_unfinished(awaited))) < len(awaited):
        return None
    if min((yield from timers.time_to_next(tx))) < math.inf:
        return None
    aliases = {name: task.name for name, task in known.items() if name != task.name}
    dead, policies = None, (yield from read_policies(Policies(aliases=aliases)))
    for active, task, key, state in (yield _ACTIVE, {}):
        if task not in known or active in waits:
            continue
        if state == State.RUNNING or known[task].policy.ordered != "strict":
            return None
        turn = (yield from find_turns([(task, key)], policies)).get((known[task].name, key))
        if not turn or turn.state != State.DEAD:
            return None
        dead = turn.id
    return dead


async def _refuse_hopeless_receives(
    client: Client, job_id: int, known: Collection[str], to_send: Signals
) -> None:
    if names := await client._store.read(_find_hopeless_receives, job_id, known, to_send):
        raise ConfigError(
            f"the job waits for the signal {' or '.join(map(repr, names))}, which nothing in "
            f"run_job sends; give it signals=[({names[0]!r}, value)]"
        )


def _find_hopeless_receives(
    tx: Transaction, job_id: int, known: Collection[str], to_send: Signals
) -> Operation[list[str]]:
    """The signals that jobs wait for, if nothing else is left to happen."""
    if not (receives := (yield _AWAITED_RECEIVES, {"id": job_id})):
        return []
    if (yield from to_send.find_due(tx)):
        return []
    if any(task in known for (task,) in (yield _TASKS_TO_RUN, {})):
        return []
    if min((yield from timers.time_to_next(tx))) < math.inf:
        return []
    return sorted({signal for (name,) in receives for signal in signals_of(name)})


def _find_needed(tx: Transaction, awaited: set[int]) -> Operation[dict[int, list[Unfinished]]]:
    return find_needed(awaited, {})


async def assert_enqueued(client: Client, call: Call[Any]) -> JobInfo:
    """The newest job that matches the call and is not cancelled.

    The task, arguments, queue, priority, keys, `timeout` and `fail_fast` are always compared;
    `delay`, `run_at`, `expires_in`, `headers`, `tags`, `cost` and `depends_on` if they are given.
    Raises `AssertionError`, which shows how the task's jobs differ, if there is no match.
    """
    return await find_match(client, call)
