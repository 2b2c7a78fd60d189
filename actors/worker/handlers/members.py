"""The members of a job's context that make it a workflow, in each calling style."""

import functools
import inspect
import json
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Literal, ParamSpec, TypeVar, cast, overload

import trio

from actors.client import blocking
from actors.client.links.hub import Hub
from actors.client.links.link import Link, running_library
from actors.model import put_off, validation
from actors.model.errors import ConfigError, JobCancelled, JobFailed, PayloadError
from actors.model.states import Phase
from actors.model.step_policy import Step
from actors.model.steps import CALLED, UNDOES, Changes, StepKind, receive_name
from actors.model.tags import inherit
from actors.model.validation import Duration
from actors.model.work import NewJob
from actors.store.drivers import callers
from actors.store.schema.stored_json import write_job
from actors.store.workflows.completion import HAS_CHILDREN, Completion, complete
from actors.tasks.annotations import return_type_of
from actors.tasks.prepare import list_calls, not_a_call, prepare
from actors.tasks.task import Call
from actors.worker.attempts.failures import no_signal
from actors.worker.handlers import django_connections
from actors.worker.handlers.attempt import Attempt
from actors.worker.handlers.thread_control import call_step
from actors.worker.workflows.tries import try_of

if TYPE_CHECKING:
    from actors.worker.workflows.calling import Caller
    from actors.worker.workflows.run import Run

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

_IN_ATOMIC = (
    "a step or wait cannot be inside transaction.atomic(), whose writes could be rolled back "
    "after the step was stored; open the transaction inside the step's function"
)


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
        self,
        name: str | Step,
        function: Callable[P, Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    async def step(
        self, name: str | Step, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @_in_own_style
    async def step(
        self, name: str | Step, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call the function and store its result, unless an earlier run has. Gives that result."""
        options = name if isinstance(name, Step) else None
        name = options.name if options else validation.name("name", name)
        if not callable(function):
            if inspect.iscoroutine(function):
                function.close()
            raise ConfigError(f'step {name!r}: write step("{name}", f, x), and not f(x)')
        kind, within = return_type_of(function), try_of(self._attempt)
        if within and options and options.retry:
            raise ConfigError(
                f"step {name!r} is inside step {within.name!r}, so give that the retry"
            )
        bound = functools.partial(function, *args, **kwargs)
        if options and options.timeout:
            call = functools.partial(self._call_within, options, bound)
        elif self._library and inspect.iscoroutinefunction(function):
            call = bound
        else:
            call = functools.partial(self._call, bound)
        outer = put_off.current_call.get() if within else None
        if outer and outer.answers and name in outer.results:
            return outer.results[name]
        caller = self._caller(self._run())
        await caller.ask(StepKind.STEP, name, within)
        result = await caller.step(call, kind, options.retry if options else None)
        if outer:
            outer.results[name] = result
        return result

    @_in_own_style
    async def sleep(self, name: str, until: Duration | datetime) -> None:
        """Wait, with no slot, for a duration or until an instant. The first run fixes the end."""
        name = validation.name("name", name)
        if isinstance(until, datetime):
            await self._wait(StepKind.SLEEP, name, due_at=validation.instant("until", until))
        else:
            await self._wait(StepKind.SLEEP, name, seconds=_seconds_left("duration", until))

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
    async def call(self, name: str, call: Call[T], *, timeout: Duration | None = None) -> T:
        """Run a child job, and wait with no slot for its result."""
        [result] = await self.call_many(name, [call], timeout=timeout)
        return result

    @overload
    async def call_many(
        self,
        name: str,
        calls: Iterable[Call[T]],
        *,
        timeout: Duration | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[T]: ...
    @overload
    async def call_many(
        self,
        name: str,
        calls: Iterable[Call[T]],
        *,
        timeout: Duration | None = None,
        return_exceptions: bool,
    ) -> list[T | JobFailed | JobCancelled]: ...
    @_in_own_style
    async def call_many(
        self,
        name: str,
        calls: Iterable[Call[Any]],
        *,
        timeout: Duration | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Run child jobs, and wait for all to end. Raises for the first that did not complete.

        At the timeout the children are cancelled, and this raises `TimeoutError`.
        """
        name, listed, seconds = validation.name("name", name), list_calls(calls), _limit(timeout)
        validation.flag("return_exceptions", return_exceptions)
        for position, each in enumerate(listed):
            if not isinstance(each, Call):
                raise not_a_call(f"entry {position} of {name!r}", each)
        if not listed:
            return []
        children = [] if self._run().has_stored(name) else self._as_children(listed, CALLED)
        caller = await self._wait(StepKind.CALL, name, seconds=seconds, children=children)
        return caller.results(listed, return_exceptions=return_exceptions)

    @_in_own_style
    async def on_abort(self, name: str, call: Call[Any]) -> None:
        """Store a call to be run if the job ends dead or cancelled. The newest runs first."""
        name = validation.name("name", name)
        if not isinstance(call, Call):
            raise not_a_call(f"on_abort {name!r}", call)
        [job] = self._as_children([call], UNDOES)
        if job.needs:
            raise ConfigError(f"on_abort {name!r}: its call cannot have depends_on")
        await self._wait(StepKind.ON_ABORT, name, value=json.dumps(write_job(job)))

    @_in_own_style
    async def patched(self, name: str) -> bool:
        """Whether to take new code: False for a job that had passed this place before a deploy."""
        caller = await self._wait(StepKind.PATCH, validation.name("name", name))
        return caller.ticket.row.value == "true"

    @_in_own_style
    async def complete_on(self, connection: Any, result: Any = None) -> None:
        """Complete the job in this connection's transaction: both happen, or neither."""
        attempt = self._attempt
        if attempt.spawned or attempt.task.policy.finalize or attempt.claim.phase:
            raise ConfigError(HAS_CHILDREN)
        if workflow := attempt.workflow:
            workflow.raise_if_over()
        text = attempt.context.codec.write_result(
            result, attempt.task.result_type, attempt.task.name
        )
        in_worker = functools.partial(
            _completion, attempt, text, workflow.unstored() if workflow else None
        )
        completion = await self._link.run(in_worker)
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
        within, call = try_of(self._attempt), put_off.current_call.get()
        if within and call and call.step == within.name:
            return self._read(call.receive(put_off.Receive(names, _limit(timeout))), names, kind)
        caller = await self._wait(StepKind.RECEIVE, receive_name(names), seconds=_limit(timeout))
        return await caller.receive(kind)

    def _read(self, answer: put_off.Answer, names: list[str], kind: Any) -> tuple[str, Any]:
        if answer.names != names:
            raise self._run().fault(ConfigError(f"a step waited for {answer.names}, not {names}"))
        if answer.signal is None:
            raise no_signal(names)
        (name, value), codec = answer.signal, self._attempt.context.codec
        what = f"the value of signal {name!r}"
        try:
            return name, codec.read_result(codec.write_untyped(value, what), kind, what)
        except PayloadError as error:
            raise self._run().fault(error) from None

    async def _wait(self, kind: StepKind, name: str, **more: Any) -> "Caller":
        if within := try_of(self._attempt):
            raise ConfigError(f"step {within.name!r} cannot wait; use {kind} between steps")
        run = self._run()
        if self._attempt.claim.phase != Phase.RUN and kind != StepKind.PATCH:
            raise run.fault(ConfigError(f"finalize and abort can take steps, but cannot {kind}"))
        caller = self._caller(run)
        await caller.ask(kind, name, **more)
        return caller

    def _run(self) -> "Run":
        attempt = self._attempt
        if attempt.uses_complete_on:
            raise ConfigError("no step or wait can follow complete_on(), which ends the job")
        run = attempt.open_workflow().current_run()
        if not self._library and django_connections.is_in_atomic_block():
            raise run.fault(ConfigError(_IN_ATOMIC))
        return run

    def _caller(self, run: "Run") -> "Caller":
        return self._attempt.open_workflow().caller(run, self._library)

    def _as_children(self, calls: list[Call[Any]], role: int) -> list[NewJob]:
        codec, _, headers = self._attempt.context.client._options[:3]
        jobs = inherit(prepare(calls, codec, headers), self._attempt.claim.tags)
        return [job._replace(placement=job.placement._replace(optional=role)) for job in jobs]

    async def _call(self, function: Callable[[], Any], deadline: float = math.inf) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function()
        attempt = self._attempt
        in_thread = attempt.context.call_step_in_thread
        value = await self._link.run(lambda _: in_thread(attempt, function, deadline))
        return await value if inspect.isawaitable(value) else value

    async def _call_within(self, step: Step, function: Callable[[], Any]) -> Any:
        seconds = cast(float, step.timeout)
        deadline = self._attempt.context.now() + seconds
        if self._library == "trio":
            with trio.move_on_after(seconds):
                return await self._call(function, deadline)
            raise step.timeout_error()
        import asyncio  # Late, so that other workers do not load it.

        try:
            async with asyncio.timeout(seconds) as scope:
                return await self._call(function, deadline)
        except TimeoutError as error:
            raise (step.timeout_error() if scope.expired() else error) from error.__cause__


async def _completion(
    attempt: Attempt, result: str, changes: Changes | None, hub: Hub
) -> Completion:
    """In the worker, which has the attempt's outbox."""
    attempt.uses_complete_on = True
    report = attempt.outbox.report_with_end(changes, has_succeeded=True) if attempt.outbox else None
    return Completion(attempt.claim.id, attempt.claim.origin, result, report, changes)


def _limit(timeout: Duration | None) -> float | None:
    return None if timeout in (None, math.inf) else _seconds_left("timeout", timeout)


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

    async def _call(self, function: Callable[[], Any], deadline: float = math.inf) -> Any:
        value = call_step(function)
        return self._attempt.context.wait_for(value) if inspect.isawaitable(value) else value

    async def _call_within(self, step: Step, function: Callable[[], Any]) -> Any:
        """In another thread, since only that can be left behind."""
        return self._attempt.context.call_step_within(self._attempt, step, function)


class BlockingMembers:
    _attempt: Attempt

    @property
    def _async(self) -> AsyncMembers:
        return _WithoutLoop(self._attempt)

    @overload
    def step(
        self,
        name: str | Step,
        function: Callable[P, Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T: ...
    @overload
    def step(
        self, name: str | Step, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    def step(
        self, name: str | Step, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call the function and store its result, unless an earlier run has. Gives that result."""
        return blocking.finish(self._async.step(name, function, *args, **kwargs))

    @overload
    def receive(self, name: str, type: type[T], timeout: Duration | None = None) -> T: ...
    @overload
    def receive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any: ...
    def receive(self, name: str, type: Any = Any, timeout: Duration | None = None) -> Any:
        """Take the oldest unread signal of this name, and wait with no slot if there is none."""
        return blocking.finish(self._async.receive(name, type, timeout))

    def call(self, name: str, call: Call[T], *, timeout: Duration | None = None) -> T:
        """Run a child job, and wait with no slot for its result."""
        return blocking.finish(self._async.call(name, call, timeout=timeout))

    @overload
    def call_many(
        self,
        name: str,
        calls: Iterable[Call[T]],
        *,
        timeout: Duration | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[T]: ...
    @overload
    def call_many(
        self,
        name: str,
        calls: Iterable[Call[T]],
        *,
        timeout: Duration | None = None,
        return_exceptions: bool,
    ) -> list[T | JobFailed | JobCancelled]: ...
    def call_many(self, name: str, calls: Iterable[Call[Any]], **options: Any) -> list[Any]:
        """Run child jobs, and wait for all to end. Raises for the first that did not complete."""
        return cast(list[Any], blocking.finish(self._async.call_many(name, calls, **options)))

    on_abort = blocking._blocking(AsyncMembers.on_abort)
    patched = blocking._blocking(AsyncMembers.patched)
    sleep = blocking._blocking(AsyncMembers.sleep)
    receive_any = blocking._blocking(AsyncMembers.receive_any)
    complete_on = blocking._blocking(AsyncMembers.complete_on)
