"""What a handler sees of its job, in each of the three calling styles."""

import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from json import loads
from typing import TYPE_CHECKING, Any, TypeVar, cast

import trio

from actors.client import Client, blocking
from actors.client.links.link import Link
from actors.client.waiting import current_job_var
from actors.model import put_off, validation
from actors.model.errors import ActorsError, ConfigError
from actors.model.limit import MAX_COST, Limit, limit_name, refuse_unlisted
from actors.model.records import Progress, moment
from actors.model.resets import Resets
from actors.model.states import Phase
from actors.model.streams import OUTSIDE
from actors.model.tags import read_tags
from actors.model.work import Claim
from actors.store.workflows.completion import HAS_CHILDREN
from actors.tasks.plain import load
from actors.tasks.prepare import list_calls
from actors.tasks.task import Call
from actors.worker.handlers import thread_control
from actors.worker.handlers.attempt import Attempt, SpawnedCalls
from actors.worker.handlers.logs import JobLogger
from actors.worker.handlers.members import AsyncMembers, BlockingMembers
from actors.worker.messages import Awaiting, DoneAwaiting
from actors.worker.workflows.tries import ending_lock, try_of

if TYPE_CHECKING:
    from actors.client import aio

T = TypeVar("T")


class _Facts:
    """What a claim says of its job."""

    _attempt: Attempt

    @property
    def _claim(self) -> Claim:
        raise NotImplementedError

    @property
    def id(self) -> int:
        return self._claim.id

    @property
    def task(self) -> str:
        return self._claim.origin.task

    @property
    def queue(self) -> str:
        return self._claim.origin.queue

    @property
    def key(self) -> str | None:
        return self._claim.origin.key or None

    @property
    def parent_id(self) -> int | None:
        return self._claim.parent_id

    @property
    def attempt(self) -> int:
        """From 1. Each phase counts its own."""
        return self._claim.failures + 1

    @property
    def phase(self) -> str:
        """One of "run", "finalize" and "abort"."""
        return Phase(self._claim.phase).name.lower()

    @property
    def scheduled_for(self) -> datetime:
        """When the job was first due: its schedule's tick, its `run_at`, or its enqueue."""
        return moment(self._claim.scheduled_for)

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, as the plain JSON data that `JobInfo` shows. Changing them changes nothing."""
        if (stored := self._claim.arguments) is None:  # A child process is sent only their values.
            worker = self._attempt.context.blocking_client._link
            stored = blocking.finish(worker.run(partial(_arguments_in_worker, self.id)))
        arguments: dict[str, Any] = load(stored, f"task {self.task!r}: the call")
        return arguments

    @property
    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = loads(self._claim.headers or "{}")
        return headers

    @property
    def tags(self) -> list[str]:
        """Those that it inherited come first."""
        return read_tags(self._claim.tags)

    def idempotency_key(self, name: str) -> str:
        """A UUID for this job and name, the same on every run, until a replay drops that step."""
        import uuid  # Late, since most workers never ask.

        claim, name = self._claim, validation.name("name", name)
        resets = Resets.read(claim.resets)
        renewed = f".{resets.renewals[name]}" if name in resets.renewals else ""
        # Another database has a job of this id too, but not one that fell due at the same time.
        job = f"{claim.id} {claim.scheduled_for:.6f} {resets.restarts}{renewed} {claim.phase:d}"
        return str(uuid.uuid5(uuid.NAMESPACE_URL, f"actors {job} {name}"))


async def _arguments_in_worker(job_id: int, hub: object) -> str | bytes:
    return next(x.arguments or "" for x in current_job()._claim.jobs() if x.id == job_id)


class BatchedJob(_Facts):
    """The job behind one row of a batch task's call."""

    def __init__(self, attempt: Attempt, claim: Claim) -> None:
        self._attempt = attempt
        self._own_claim = claim

    def __repr__(self) -> str:
        return f"<BatchedJob {self.id} {self.task} attempt {self.attempt}>"

    @property
    def _claim(self) -> Claim:
        return self._own_claim


class BaseContext(_Facts):
    """The members that never wait, and so are the same in every style and work in any thread."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def __repr__(self) -> str:
        return f"<JobContext {self.id} {self.task} attempt {self.attempt}>"

    @property
    def _claim(self) -> Claim:
        return self._attempt.claim

    @property
    def batch(self) -> list[BatchedJob]:
        """In a batch task, the job of each row, in order. In any other task it is empty."""
        return [BatchedJob(self._attempt, claim) for claim in self._attempt.batch]

    @property
    def timed_out(self) -> bool:
        """Whether the attempt's timeout has passed, and so is the cause of a cancel."""
        attempt = self._attempt
        return not attempt.stopped and attempt.context.now() >= attempt.deadline

    @property
    def logger(self) -> logging.Logger:
        """Its latest 1,000 lines are stored with the job, from the level INFO up by default."""
        attempt = self._attempt
        if attempt.logger is None:
            new = JobLogger(attempt)
            vars(attempt).setdefault("logger", new)  # In one step, for threads.
        return cast(JobLogger, attempt.logger)

    def idempotency_key(self, name: str) -> str:
        """A UUID for this job and name, the same on every run, until a replay drops that step."""
        self._attempt.refuse_in_batch(
            "have one idempotency key", "each job in current_job().batch has its own"
        )
        return super().idempotency_key(name)

    def check_cancelled(self) -> None:
        """Raise if the job is to stop, or is past its timeout. Let that exception pass."""
        attempt = self._attempt
        if attempt.is_ending:
            thread_control.raise_cancelled()
        with suppress(RuntimeError):  # Only a thread that we gave a step knows of its own cancel.
            trio.from_thread.check_cancelled()

    def state(self, kind: type[T]) -> T:
        """The one object in the worker's `state` that is an instance of `kind`."""
        return self._attempt.context.find_state(kind)

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        """Call this as often as you like: only the latest is stored, a few times a second."""
        for name, number in (("done", done), ("total", 0 if total is None else total)):
            if not isinstance(number, int | float) or not math.isfinite(number):
                validation.refuse(name, number, "it must be a finite number")
        progress = Progress(done, total, validation.storable(str(message), 500))
        self._attempt.open_outbox().set_progress(progress)

    def emit(self, value: Any) -> None:
        """Add a value to the job's stream, which `Job.stream()` reads. This never waits."""
        attempt = self._attempt
        attempt.refuse_in_batch("emit", "do that in an ordinary task")
        text = attempt.context.codec.write_untyped(value, "the emitted value")
        within, call = try_of(attempt), put_off.current_call.get()
        if within and call and call.answers:  # It has emitted this before.
            return
        with ending_lock:
            if not (within and within.is_over):
                step = within.name if within else OUTSIDE
                attempt.open_outbox().emit(step, text, attempt.workflow is not None)

    @property
    def step_name(self) -> str | None:
        """Of the step that the calling code is part of, if any."""
        within = try_of(self._attempt)
        return within.name if within else None

    def report_cost(self, limit: Limit | str, cost: int) -> None:
        """Say what this attempt really costs under a limit, in place of its call's estimate."""
        attempt, name = self._attempt, limit_name("limit", limit)
        refuse_unlisted([name], attempt.task.policy.limits)
        attempt.open_outbox().set_cost(name, validation.integer("cost", cost, 0, MAX_COST))

    def spawn_child(self, call: Call[Any], optional: bool = False) -> None:
        self.spawn_children([call], optional)

    def spawn_children(self, calls: Iterable[Call[Any]], optional: bool = False) -> None:
        """Add children. They are stored when this attempt returns, and not if it fails."""
        self._attempt.refuse_in_batch("spawn children", "enqueue them with current_job().client")
        if self._attempt.claim.phase != Phase.RUN or self._attempt.has_returned:
            raise ConfigError("only the first phase of a job can spawn children, while it runs")
        if self._attempt.uses_complete_on:
            raise ConfigError(HAS_CHILDREN)
        headers = self._attempt.context.headers
        spawned = SpawnedCalls(list_calls(calls), optional, headers() if headers else {})
        vars(self._attempt).setdefault("spawned", []).append(spawned)  # In one step, for threads.

    def _is_running_on(self, database: str) -> bool:
        attempt = self._attempt
        return attempt.context.store.driver.identity == database and not attempt.has_returned

    @contextmanager
    def _lending_slot(self, job_id: int, on_deadlock: Callable[[str], None]) -> Iterator[None]:
        tell_scheduler = self._attempt.context.tell_scheduler
        tell_scheduler(wait := Awaiting(self._attempt.claim, job_id, on_deadlock))
        try:
            yield
        finally:
            tell_scheduler(DoneAwaiting(wait))


class JobContext(BaseContext, AsyncMembers):
    """One attempt of a job, for trio code."""

    _library = "trio"

    @property
    def client(self) -> Client:
        return self._attempt.context.client

    @property
    def _link(self) -> Link:
        return self.client._link


Middleware = Callable[[JobContext, Callable[[], Awaitable[None]]], Awaitable[None]]


class AsyncioJobContext(BaseContext, AsyncMembers):
    """One attempt of a job, for asyncio code."""

    _library = "asyncio"

    @property
    def client(self) -> "aio.Client":
        return self._attempt.context.asyncio_client

    @property
    def _link(self) -> Link:
        return self.client._link


class BlockingJobContext(BaseContext, BlockingMembers):
    """One attempt of a job, for code with no event loop."""

    @property
    def client(self) -> blocking.Client:
        return self._attempt.context.blocking_client


def current_asyncio_job() -> AsyncioJobContext:
    """The job that the calling code runs for, with members to await under asyncio."""
    return AsyncioJobContext(current_job()._attempt)


def current_blocking_job() -> BlockingJobContext:
    """The job that the calling code runs for, with members that block."""
    return BlockingJobContext(current_job()._attempt)


def current_job() -> JobContext:
    """The job that the calling code runs for."""
    try:
        return cast(JobContext, current_job_var.get())
    except LookupError:
        raise ActorsError(
            "current_job() works only inside a job; to run one in a test, "
            "use actors.testing.run_job(task.bind(...))"
        ) from None
