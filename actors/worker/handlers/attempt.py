"""Running one attempt: from a claim, through middleware and the handler, to an outcome."""

import functools
import inspect
import itertools
import logging
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import trio
from trio.lowlevel import disable_ki_protection

from actors.model import history, validation
from actors.model.errors import ActorsError, PayloadError
from actors.model.limiter import Scope
from actors.model.records import moment
from actors.model.states import Phase
from actors.model.work import Claim, Ending, NewJob, Outcome, Spawn
from actors.tasks.call import prepare, with_headers
from actors.tasks.signals import GiveUp, RetryAfter, Snooze
from actors.tasks.task import AnyTask
from actors.worker.handlers.children import Children
from actors.worker.handlers.context import JobContext, WorkerContext
from actors.worker.handlers.in_thread import Threads
from actors.worker.settings import Middleware

logger = logging.getLogger("actors")

_MIDDLEWARE_GRACE = 2.0


class _Hopeless(PayloadError):
    """One about the job's own payload, which another attempt would only repeat."""


class Attempts:
    def __init__(
        self,
        tasks: Mapping[str, AnyTask],
        middleware: Sequence[Middleware],
        surroundings: WorkerContext,
    ) -> None:
        self._tasks = tasks
        self._middleware = middleware
        self.surroundings = surroundings
        self._codec = surroundings.codec
        self.threads = Threads()
        self._finishing: dict[Claim, trio.CancelScope] = {}

    # Ctrl-C must be able to break into a handler that never yields.
    @disable_ki_protection
    async def run(self, job: JobContext) -> Outcome:
        """Raises whatever the handler raises; `failed` makes an outcome of that."""
        claim = job._claim
        task = self._tasks[claim.origin.task]
        try:
            if self._middleware:
                value = await self._through_middleware(job, task)
            else:
                value = await self._call(task, claim)
        finally:
            job._returned = True
        if claim.phase == Phase.ABORT:
            return Outcome(claim, Ending.ABORTED)
        kind = task.result_type if claim.phase else task.value_type
        try:
            result = self._codec.write_result(value, kind, task.name)
        except PayloadError as error:
            raise _Hopeless(str(error)) from None
        if not claim.phase and (job._children or task.policy.finalize):
            return self._spawned(job, task, result)
        return Outcome(claim, Ending.COMPLETED, result)

    def _call(self, task: AnyTask, claim: Claim) -> Awaitable[Any]:
        try:
            if claim.phase:
                step, arguments = self._later_phase(task, claim)
            else:
                args, kwargs = task.parameters.read(claim.arguments, self._codec)
        except PayloadError as error:
            raise _Hopeless(str(error)) from None
        if claim.phase:
            return step(*arguments)
        if task.is_async:
            return task.function(*args, **kwargs)  # type: ignore[no-any-return]
        return self._in_thread(functools.partial(task.function, *args, **kwargs), claim)

    async def _in_thread(self, function: Callable[[], Any], claim: Claim) -> Any:
        value = await self.threads.run(function, claim)
        # A plain wrapper round an async function looks like a thread handler.
        return await value if inspect.iscoroutine(value) else value

    def _later_phase(
        self, task: AnyTask, claim: Claim
    ) -> tuple[Callable[..., Awaitable[Any]], list[Any]]:
        assert claim.value is not None
        what = f"task {task.name!r}: the value of its first phase"
        arguments = [self._codec.read_result(claim.value, task.value_type, what)]
        step = task.policy.finalize if claim.phase == Phase.FINALIZE else task.policy.abort
        if step is None:
            raise PayloadError(f"task {task.name!r} no longer has the step that this job needs")
        if claim.phase == Phase.FINALIZE:
            store = self.surroundings.store
            arguments.append(Children(store, self._codec, claim.id, task.child_type))
        return step, arguments

    async def _through_middleware(self, job: JobContext, task: AnyTask) -> Any:
        returned: list[Any] = []
        raised: list[Exception] = []
        spawned_before: int | None = None
        claim = job._claim
        deadline = trio.current_effective_deadline() if claim.timeout else math.inf

        async def call_handler() -> None:
            nonlocal spawned_before
            if spawned_before is None:
                spawned_before = len(job._children)
            else:  # A middleware calls again.
                job._children = list(job._children[:spawned_before])
                finishing.shield, finishing.deadline = False, math.inf
            try:
                returned.append(await self._call(task, claim))
            except Exception as error:
                raised.append(error)
                if trio.current_effective_deadline() == -math.inf:
                    let_finish()
                raise
            let_finish()

        def let_finish() -> None:
            """The handler has had its say, which a cancel of the middleware would throw away."""
            finishing.shield = True
            if claim.stopped:
                self.hurry(claim)
            elif deadline < math.inf:
                finishing.deadline = max(deadline, trio.current_time()) + _MIDDLEWARE_GRACE

        call_next: Callable[[], Awaitable[None]] = call_handler
        for middleware in reversed(self._middleware):
            call_next = functools.partial(middleware, job, call_next)
        try:
            with trio.CancelScope() as finishing:
                self._finishing[claim] = finishing
                await call_next()
        except RuntimeError as error:
            if not (returned and left_scope_open(error)):
                raise
        finally:
            del self._finishing[claim]
        if finishing.cancelled_caught:
            await trio.lowlevel.checkpoint()  # Raises the cancel that was held back.
        if returned:
            return returned[-1]
        raise raised[-1] if raised else ActorsError("no middleware let call_next() succeed")

    def hurry(self, claim: Claim) -> None:
        """Bound the time left to the middleware of a stopped attempt whose handler has returned."""
        if (finishing := self._finishing.get(claim)) and finishing.shield:
            finishing.deadline = min(finishing.deadline, trio.current_time() + _MIDDLEWARE_GRACE)

    def _spawned(self, job: JobContext, task: AnyTask, result: str) -> Outcome:
        outcome = Outcome(job._claim, Ending.SPAWNED, result)
        children: list[NewJob] = []
        spawns = job._children
        try:
            # One batch, so that a child may depend on one from another spawn.
            jobs = iter(prepare([call for each in spawns for call in each.calls], self._codec))
            for each in spawns:
                own = with_headers(list(itertools.islice(jobs, len(each.calls))), each.headers)
                if each.optional:
                    own = [(job[0]._replace(optional=1), job[1], job[2]) for job in own]
                children += own
        except ActorsError as error:
            outcome.failure = history.describe(error)
        outcome.spawn = Spawn(children, bool(task.policy.finalize), bool(task.policy.abort))
        return outcome

    def failed(self, claim: Claim, error: BaseException, duration: float) -> Outcome:
        """What the task's policy makes of an error."""
        retry = self._tasks[claim.origin.task].policy.retry
        causes: list[BaseException] = []
        signals: list[RetryAfter] = []
        snooze, gives_up, covered = 0.0, False, True
        for each in _leaves(error):
            if isinstance(each, _Hopeless):
                return Outcome(claim, Ending.FAILED, failure=history.describe(PayloadError(each)))
            if isinstance(each, Snooze):
                snooze = max(snooze, validation.seconds("Snooze", each.seconds))
                continue
            causes.append(each)
            if isinstance(each, RetryAfter):
                signals.append(each)
            else:
                gives_up |= isinstance(each, GiveUp)
                covered &= retry.covers(each)
        if not causes:
            return Outcome(claim, Ending.SNOOZED, delay=snooze)
        outcome = Outcome(claim, Ending.FAILED)
        outcome.failure = history.describe(error, causes[0] if len(causes) == 1 else None)
        if gives_up:
            return outcome

        outcome.unhealthy = True
        now = moment(claim.origin.claimed_at + duration)
        waits = [RetryAfter.seconds(each, now) for each in signals]  # A subclass may hide it.
        asked = max((wait for wait in waits if wait is not None), default=None)
        delay = retry.delay(claim.failures + 1, asked)
        if pauses := {each.pause for each in signals if each.pause}:
            scope = Scope("", claim.origin.task, "" if "task" in pauses else claim.origin.key)
            outcome.pause = scope, delay if asked is None else retry.floor(asked)
        if covered and claim.failures + 1 < retry.attempts:
            outcome.delay = delay
        return outcome


def left_scope_open(error: RuntimeError) -> bool:
    """Whether this is trio's complaint about that. If so, it is logged."""
    if found := "ancel scope" in str(error):
        logger.error("a handler left a cancel scope open, as a generator can: %s", error)
    return found


def _leaves(error: BaseException) -> list[BaseException]:
    """The errors themselves, out of the groups that a handler's nurseries put round them."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in _leaves(each)]
    return [error]
