"""The members of a job's context that make it a workflow, in each calling style."""

import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextvars import ContextVar
from datetime import datetime, timedelta
from typing import Any, ClassVar, ParamSpec, TypeVar, cast, overload

import trio

from actors.client import blocking
from actors.client.links.hub import Hub
from actors.client.links.link import Link, running_library
from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.steps import receive_name
from actors.model.validation import Duration
from actors.store.drivers import callers
from actors.store.workflows.completion import HAS_CHILDREN, complete
from actors.tasks.annotations import return_type_of
from actors.tasks.call import Call, list_calls, not_a_call
from actors.worker.handlers.attempt import Attempt
from actors.worker.handlers.thread_control import call_step
from actors.worker.workflows.run import Run
from actors.worker.workflows.suspension import Suspended

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])

_MOST_BYTES_OF_NAMES = 2000  # They go into one index entry.
_USE_A_WORKFLOW = "do that in an ordinary task, which may call this one"
_CONTEXTS = {
    "trio": "await actors.current_job()",
    "asyncio": "await actors.aio.current_job()",
    None: "actors.blocking.current_job()",
}

_running_step: ContextVar[tuple[Attempt, str] | None] = ContextVar("actors step", default=None)


def _in_own_style(member: F) -> F:
    """Checked at the call, since code with no event loop would drop the coroutine in silence."""

    @functools.wraps(member)
    def checked(self: "AsyncMembers", /, *args: Any, **kwargs: Any) -> Any:
        self._attempt.refuse_in_batch(f"use {member.__name__}()", _USE_A_WORKFLOW)
        if (library := running_library()) != self._library:
            context = _CONTEXTS.get(library, _CONTEXTS[None])
            raise ConfigError(
                f"this context is for {self._library or 'blocking'} code; "
                f"here, write `{context}.{member.__name__}(...)`"
            )
        return member(self, *args, **kwargs)

    return cast(F, checked)


class AsyncMembers:
    _attempt: Attempt
    _library: ClassVar[str | None]

    @property
    def _link(self) -> Link:
        raise NotImplementedError

    @overload
    async def step(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def step(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @_in_own_style
    async def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call the function and store its result, unless an earlier run has. Gives that result."""
        name = validation.name("name", name)
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise ConfigError(f'step {name!r}: write step("{name}", f, x), and not f(x)')
        kind = return_type_of(function)
        is_stored, value = await self._in_worker(Run.begin_step, name, kind)
        if is_stored:
            return value
        token = _running_step.set((self._attempt, name))
        try:
            value = await self._call(functools.partial(function, *args, **kwargs))
        except BaseException:
            await self._in_worker(Run.abandon_step, name)
            raise
        finally:
            _running_step.reset(token)
        try:
            if self._library == "asyncio":  # A cancel that is due would stop the call below unmade.
                await self._link.checkpoint_if_cancelled()
        finally:
            value = await self._in_worker(Run.end_step, name, kind, value)
        return value

    @_in_own_style
    async def sleep(self, name: str, until: Duration | datetime) -> None:
        """Wait, with no slot, for a duration or until an instant. The first run fixes the end."""
        name = validation.name("name", name)
        if isinstance(until, datetime):
            await self._wait(Run.sleep, name, None, validation.instant("until", until))
        else:
            await self._wait(Run.sleep, name, _seconds_left("duration", until), None)

    @overload
    async def receive(self, name: str, type: type[T], timeout: Duration | None = None) -> T: ...
    @overload
    async def receive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any: ...
    @_in_own_style
    async def receive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any:
        """Take the oldest unread signal of this name, and wait with no slot if there is none."""
        if isinstance(type, int | float | timedelta):
            validation.refuse("type", type, "for a time limit, write timeout=...")
        _, value = await self._receive([name], type, timeout)
        return value

    @_in_own_style
    async def receive_any(
        self, names: Iterable[str], timeout: Duration | None = None
    ) -> tuple[str, Any]:
        """`receive`, of any of these names. Gives the name, and the value as plain JSON data."""
        if isinstance(names, str) or not (listed := list(names)):
            validation.refuse("names", names, 'give a list, as in ["approved", "rejected"]')
        return await self._receive(listed, Any, timeout)

    @_in_own_style
    async def call(self, name: str, call: Call[T]) -> T:
        """Run a child job, and wait with no slot for its result."""
        [result] = await self.call_many(name, [call])
        return result

    @_in_own_style
    async def call_many(self, name: str, calls: Iterable[Call[T]]) -> list[T]:
        """Run child jobs, and wait for all to end. Raises for the first that did not complete."""
        name, listed = validation.name("name", name), list_calls(calls)
        for position, each in enumerate(listed):
            if not isinstance(each, Call):
                raise not_a_call(f"entry {position} of {name!r}", each)
        return await self._wait(Run.call_many, name, listed)

    @_in_own_style
    async def complete_on(self, connection: Any, result: Any = None) -> None:
        """Complete the job in this connection's transaction: both happen, or neither."""
        attempt = self._attempt
        if attempt.spawned or attempt.task.policy.finalize or attempt.claim.phase:
            raise ConfigError(HAS_CHILDREN)
        completion = await self._in_worker(Run.prepare_completion, result)
        attempt.uses_complete_on = True  # A child process has an attempt of its own.
        work = functools.partial(complete, completion=completion)
        if self._library and callers.is_blocking(connection):
            callers.run(connection, attempt.context.store.driver.dialect.schema, work)
        else:
            await self._link.run_on(connection, work)

    async def _receive(
        self, names: list[str], kind: Any, timeout: Duration | None
    ) -> tuple[str, Any]:
        names = [validation.name("name", each) for each in names]
        if len(receive_name(names).encode()) > _MOST_BYTES_OF_NAMES:
            validation.refuse("names", names, f"they must fit in {_MOST_BYTES_OF_NAMES} bytes")
        seconds = None if timeout in (None, math.inf) else _seconds_left("timeout", timeout)
        return await self._wait(Run.receive, names, kind, seconds)

    async def _call(self, function: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function()
        value = await self._in_worker(Run.call_in_thread, function)
        return await value if inspect.isawaitable(value) else value

    def _wait(self, method: Callable[..., Awaitable[T]], *args: Any) -> Awaitable[T]:
        attempt, step = _running_step.get() or (None, "")
        if attempt is self._attempt:
            raise ConfigError(f"step {step!r} cannot wait; sleep, receive or call between steps")
        if self._may_have_branches():
            return self._in_worker(Run.wait_in_branch, method, *args)
        return self._in_worker(method, *args)

    def _may_have_branches(self) -> bool:
        """Whether the caller is a task or thread that the handler started, or has a nursery."""
        if self._library == "trio" and trio.lowlevel.current_task().child_nurseries:
            return True
        handler = getattr(self._attempt.task.function, "__code__", None)
        frame = inspect.currentframe()
        while frame and frame.f_code is not handler:
            frame = frame.f_back
        return frame is None

    def _in_worker(self, method: Callable[..., Awaitable[T]], *args: Any) -> Awaitable[T]:
        """Call a method of the attempt's `Run`. From a child process, all travels by pickle."""
        call = self._link.run(functools.partial(_call_run, self._attempt, method, args))
        return _suspend_quietly(call) if self._library == "asyncio" else call


async def _suspend_quietly(call: Awaitable[T]) -> T:
    """asyncio would log an error for each suspended task that the handler has not awaited."""
    try:
        return await call
    except Suspended:
        import asyncio  # Late, so that other workers do not load it.

        if task := asyncio.current_task():
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        raise


def _call_run(
    attempt: Attempt, method: Callable[..., Awaitable[T]], args: tuple[Any, ...], hub: Hub
) -> Awaitable[T]:
    if attempt.workflow is None:
        attempt.workflow = Run(attempt)
    return method(attempt.workflow, *args)


def _seconds_left(option: str, duration: Any) -> float:
    """A later run may work it out anew, once it has passed."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    has_passed = isinstance(seconds, int | float) and seconds < 0
    return 0.0 if has_passed else validation.seconds(option, duration)


class _WithoutLoop(AsyncMembers):
    """Its awaits block, so that `blocking.finish` can run them."""

    _library = None

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def _link(self) -> Link:
        return self._attempt.context.blocking_client._link

    async def _call(self, function: Callable[[], Any]) -> Any:
        value = call_step(function)
        return self._attempt.context.wait_for(value) if inspect.isawaitable(value) else value


class BlockingMembers:
    _attempt: Attempt

    @property
    def _async(self) -> AsyncMembers:
        return _WithoutLoop(self._attempt)

    @overload
    def step(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def step(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function and store its result, unless an earlier run has. Gives that result."""
        return blocking.finish(self._async.step(name, function, *args, **kwargs))

    @overload
    def receive(self, name: str, type: type[T], timeout: Duration | None = None) -> T: ...
    @overload
    def receive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any: ...
    def receive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any:
        """Take the oldest unread signal of this name, and wait with no slot if there is none."""
        return blocking.finish(self._async.receive(name, type, timeout))

    def call(self, name: str, call: Call[T]) -> T:
        """Run a child job, and wait with no slot for its result."""
        return blocking.finish(self._async.call(name, call))

    def call_many(self, name: str, calls: Iterable[Call[T]]) -> list[T]:
        """Run child jobs, and wait for all to end. Raises for the first that did not complete."""
        return blocking.finish(self._async.call_many(name, calls))

    sleep = blocking._blocking(AsyncMembers.sleep)
    receive_any = blocking._blocking(AsyncMembers.receive_any)
    complete_on = blocking._blocking(AsyncMembers.complete_on)
