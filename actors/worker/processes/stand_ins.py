"""What stands in a child for the client and state of its worker, and asks for the real thing.

So a child needs no connection to the database, nor the worker's converter, which has no pickle.
"""

import concurrent.futures
import contextvars
import functools
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar, cast

import trio

from actors.client import blocking, sentry
from actors.client.links.blocking import BlockingLink
from actors.client.links.hub import Hub
from actors.client.options import Options
from actors.client.waiting import current_job_var, on_stored_elsewhere
from actors.model.errors import ConfigError
from actors.model.step_policy import Step
from actors.store.drivers.callers.home import Home
from actors.store.store import Store
from actors.tasks.codec import DEFAULT_CODEC, Codec
from actors.worker.attempts.outbox import Outbox
from actors.worker.attempts.state import AttemptState, WorkerContext
from actors.worker.handlers import django_connections, thread_control
from actors.worker.handlers.context import current_job
from actors.worker.messages import Awaiting, DoneAwaiting, Notice
from actors.worker.processes import oversize, pickling
from actors.worker.processes.parent import Parent

T = TypeVar("T")


class ContextInChild(WorkerContext):
    """What a handler's `JobContext` uses of a `WorkerContext`."""

    is_in_child = True

    def __init__(self, parent: Parent) -> None:
        self.now = time.monotonic
        self.headers = None  # The worker adds them to spawned calls.
        self.tell_scheduler = self._pass_on_wait
        self._parent = parent
        self._state: dict[type, Any] = {}
        self._waits: dict[Awaiting, int] = {}

    @cached_property
    def blocking_client(self) -> blocking.Client:
        has_converter, max_pending, has_headers = self._parent.ask(_describe_client)
        codec = Codec() if has_converter else DEFAULT_CODEC
        if has_converter:
            codec._conversion = cast(Any, _ConversionInWorker(self._parent))
        headers = functools.partial(self._parent.ask, _headers) if has_headers else None
        link = _LinkToWorker(self._parent, self.store)
        client = blocking.Client(link, Options(codec, max_pending, headers))
        vars(client._async)["events"] = _refuse_events
        return client

    @cached_property
    def client(self) -> Any:  # type: ignore[override]
        """Its methods block when they are awaited, and so work under any event loop."""
        return self.blocking_client._async

    @cached_property
    def codec(self) -> Codec:  # type: ignore[override]
        return self.blocking_client._async._codec

    @cached_property
    def asyncio_client(self) -> Any:
        return self.client

    @cached_property
    def store(self) -> Store:  # type: ignore[override]
        """As much of one as it takes to tell whether a connection leads to it."""
        return cast(Store, SimpleNamespace(driver=self._parent.ask(_describe_driver)))

    def find_state(self, kind: type[T]) -> T:
        """A copy, which this child keeps for its later jobs."""
        if kind not in self._state:
            self._state[kind] = self._parent.ask(lambda: _worker().find_state(kind))
        return cast(T, self._state[kind])

    def wait_for(self, awaitable: Awaitable[T]) -> T:
        async def wait() -> T:
            return await awaitable

        return trio.run(wait)

    @property
    def state(self) -> list[object]:  # type: ignore[override]
        return list(self._state.values())

    def start_call(
        self, function: Callable[[Hub], Awaitable[T]], on_answer: Callable[[T | Exception], None]
    ) -> Callable[[], None]:
        attempt, (request_id, answer) = self._parent.attempt, self._parent.request(function)

        def on_done(answer: Future[bytes]) -> None:
            value, error = pickling.loads(answer.result(), attempt)
            on_answer(value if error is None else error)

        answer.add_done_callback(on_done)
        return functools.partial(self._parent.withdraw, request_id)

    def call_step_within(
        self, attempt: AttemptState, step: Step, function: Callable[[], Any]
    ) -> Any:
        """A thread that is stuck is left behind, and interrupted when its call returns."""
        done, thread = Future[Any](), thread_control.Interruptible()

        def call() -> None:
            try:
                value = thread.run(functools.partial(thread_control.call_step, function))
                done.set_result(self.wait_for(value) if inspect.isawaitable(value) else value)
            except BaseException as error:
                done.set_exception(error)
            finally:
                django_connections.close_all()

        threading.Thread(target=contextvars.copy_context().run, args=[call], daemon=True).start()
        if concurrent.futures.wait([done], cast(float, step.timeout)).done:
            return done.result()
        thread.raise_in_thread()
        raise step.timeout_error()

    def tell_run_job(self, run: Callable[..., None], names: set[str]) -> None:
        self._parent.ask(lambda: on_stored_elsewhere.get()(run, names))

    def new_outbox(self, attempt: AttemptState) -> Outbox:
        return cast(Outbox, _OutboxInWorker(self._parent, attempt))

    def _pass_on_wait(self, notice: Notice) -> None:
        """The handler waits for a job on a client of its own, and so lends its place."""
        if isinstance(notice, Awaiting):

            def on_answer(answer: Future[bytes]) -> None:
                if cause := pickling.loads(answer.result())[0]:
                    notice.on_deadlock(cause)

            lend = functools.partial(_lend_until_deadlock, notice.job_id)
            self._waits[notice], answer = self._parent.request(lend)
            answer.add_done_callback(on_answer)
        elif isinstance(notice, DoneAwaiting):
            self._parent.withdraw(self._waits.pop(notice.wait))


class _OutboxInWorker:
    def __init__(self, parent: Parent, attempt: AttemptState) -> None:
        self._parent = parent
        self._report = functools.partial(parent.report, attempt)
        self.set_progress = functools.partial(self._report, "set_progress")
        self.emit = functools.partial(self._report, "emit")
        self.note_entry_begun = functools.partial(self._report, "note_entry_begun")
        self.note_step_failed = functools.partial(self._report, "note_step_failed")

    def set_cost(self, limit: str, cost: int) -> None:
        self._report("set_cost", limit, cost)
        self._parent.send_reports()  # It counts even if this process dies now.

    def note_caught_up(self, began_afresh: bool) -> None:
        self._report("note_caught_up", began_afresh)
        self._parent.send_reports()  # No line of the log may overtake it.


class _LinkToWorker(BlockingLink):
    def __init__(self, parent: Parent, store: Store) -> None:
        super().__init__(store.driver.location)
        self._parent = parent
        self._home = Home(store.driver)

    @property
    def commits(self) -> int:
        return self._parent.ask(lambda: _worker().store.driver.commits)

    async def run(self, function: Callable[[Hub], Awaitable[T]]) -> T:
        return self._parent.call(function)

    def home(self) -> Home:
        return self._home

    def hub(self) -> NoReturn:
        raise AssertionError("the hub is in the worker")

    def close(self) -> None:
        """The next job still needs it."""


class _ConversionInWorker:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent

    def write(self, value: Any, kind: Any, what: str) -> tuple[str, Any]:
        oversize.check_for_converter(value, what)
        return self._parent.ask(lambda: _worker().codec.write(value, kind, what))

    def write_untyped(self, value: Any, what: str) -> str:
        oversize.check_for_converter(value, what)
        return self._parent.ask(lambda: _worker().codec.write_untyped(value, what))

    def read(self, data: Any, kind: Any, what: str) -> Any:
        return self._parent.ask(lambda: _worker().codec.read(data, kind, what))


def _refuse_events(*args: Any, **kwargs: Any) -> NoReturn:
    raise ConfigError("events() does not work in a child process; follow a job with job.watch()")


# The rest runs in the worker, as do the lambdas above, in the context of the job that asked.


def _worker() -> WorkerContext:
    return current_job()._attempt.context


def _describe_client() -> tuple[bool, Mapping[str, int] | None, bool]:
    codec, max_pending, headers = _worker().client._options
    has_headers = headers is not sentry.with_trace or bool(sentry.active_sdk())
    return codec is not DEFAULT_CODEC, max_pending, has_headers


def _describe_driver() -> SimpleNamespace:
    driver = _worker().store.driver
    dialect = SimpleNamespace(schema=driver.dialect.schema, concurrent=driver.dialect.concurrent)
    return SimpleNamespace(identity=driver.identity, location=driver.location, dialect=dialect)


def _headers() -> dict[str, str]:
    return dict(headers()) if (headers := _worker().headers) else {}


async def _lend_until_deadlock(job_id: int, hub: Hub) -> str:
    send, causes = trio.open_memory_channel[str](float("inf"))
    with current_job_var.get()._lending_slot(job_id, send.send_nowait):
        return await causes.receive()
