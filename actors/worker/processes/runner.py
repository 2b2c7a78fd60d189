"""Running one handler in a child, and serving that child until the handler has ended."""

import logging
import math
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import outcome
import trio
from trio.lowlevel import enable_ki_protection

from actors.client import sentry
from actors.model.causes import InChildProcess
from actors.model.errors import ActorsError, ConfigError
from actors.model.stacks import as_traceback
from actors.model.validation import printable
from actors.model.work import Ending
from actors.store.concurrency import unwrapped_nursery
from actors.worker.attempts.failures import ProcessDied, UnfitPayload
from actors.worker.attempts.state import WorkerContext
from actors.worker.handlers.attempt import Attempt
from actors.worker.processes import pickling
from actors.worker.processes.pool import Pool
from actors.worker.processes.process import ChildProcess
from actors.worker.processes.wire import Kind, Message, frame

logger = logging.getLogger("actors")

_SECONDS_BETWEEN_STARTS = 1.0


class ProcessRunner:
    def __init__(
        self, pool: Pool, context: WorkerContext, await_in_trio: Callable[[list[Attempt]], None]
    ) -> None:
        self._pool = pool
        self._worker = context
        self._await_in_trio = await_in_trio

    def start(self, attempts: list[Attempt]) -> None:
        self._await_in_trio(attempts)  # A child needs a task to serve it.

    def stop(self, attempt: Attempt) -> None:
        """It has yet to start, and now never will."""

    def time_out(self, attempt: Attempt) -> None:
        """Its task's cancel scope sees to that."""

    def close(self) -> None:
        """No handler outlasts the cancel of its `call`."""

    @enable_ki_protection
    async def call(self, attempt: Attempt) -> Any:
        """If cancelled, this kills the child, and waits until it is gone."""
        job = _write_job(attempt)
        with self._worker.store.clock.working_outside():
            child = await self._take_child(attempt)
            try:
                await child.jobs.send(frame(Kind.RUN, job))
                # A short job may be done already. Its outcome then shares a commit with the next.
                child.jobs.read()
                done = await _Conversation(child, attempt).until_done()
            except BaseException as error:
                await self._replace(child)
                if not isinstance(error, EOFError):
                    raise
                job_name = f"job {attempt.claim.id} ({printable(attempt.task.name)})"
                logger.warning("%s while it ran %s", child.fate, job_name)
                ending = Ending.RELEASED if self._worker.is_stopping() else Ending.CRASHED
                raise ProcessDied(child.fate, ending) from None
            self._pool.put_back(child)
        return _read_ending(done, attempt)

    async def _take_child(self, attempt: Attempt) -> ChildProcess:
        """One that cannot start is no fault of the job's, which goes back to its queue."""
        try:
            if not (child := await self._pool.take()).is_ready:
                await self._get_ready(child, attempt)
        except (ConfigError, OSError) as error:
            logger.error("job %d has no process to run in: %s", attempt.claim.id, error)
            with trio.CancelScope(shield=True):  # From the job's timeout.
                await trio.sleep(_SECONDS_BETWEEN_STARTS)
            raise ProcessDied(str(error), Ending.UNSTARTED) from None
        return child

    async def _replace(self, child: ChildProcess) -> None:
        await self._pool.discard(child)
        with suppress(OSError):  # The next job will try again, and report it.
            self._pool.fill()

    async def _get_ready(self, child: ChildProcess, attempt: Attempt) -> None:
        """The time that a new child takes over its imports is no part of the job's timeout."""
        assert attempt.scope
        attempt.scope.deadline, began = math.inf, self._worker.now()
        try:
            await child.get_ready()
        except BaseException:
            await self._replace(child)
            raise
        finally:
            attempt.started_at += self._worker.now() - began
            attempt.scope.deadline = attempt.deadline


def _write_job(attempt: Attempt) -> bytes:
    _, args, kwargs = attempt.read_call()
    try:
        arguments = pickling.dumps((args, kwargs), attempt)
    except Exception as error:
        raise UnfitPayload(f"the arguments cannot be sent to a child process: {error}") from None
    # Plain tuples, since pickle looks a class up by its name each time.
    origin = tuple(attempt.claim.origin._replace(others=()))
    jobs = [x._replace(arguments=None, value=None)[1:] for x in (attempt.claim, *attempt.batch)]
    earlier = attempt.workflow.so_far if attempt.workflow else None  # Of middleware's runs.
    return pickle.dumps((attempt.task.name, origin, jobs, arguments, earlier))


def _read_ending(done: Message, attempt: Attempt) -> Any:
    """Return what the handler returned, or raise what it raised."""
    raised, rest, conclusion = pickle.loads(done.body)
    if conclusion:
        attempt.open_workflow().so_far = conclusion
    try:
        value, spawned = pickling.loads(rest, attempt)
    except Exception as error:
        if not raised:
            raise UnfitPayload(f"the result cannot be read from its process: {error}") from None
        value = ActorsError(f"the handler's exception cannot be read from its process: {error}")
    if raised:
        if raised.sentry_scopes and (sdk := sentry.active_sdk()):
            sentry.adopt_scopes(sdk, raised.sentry_scopes)
        error_with_stack = BaseException.with_traceback(value, as_traceback(raised.stack))
        raise error_with_stack from (InChildProcess(*raised.chain) if raised.chain else None)
    if spawned:
        headers = attempt.context.headers() if attempt.context.headers else {}
        attempt.spawned = [*attempt.spawned, *(each._replace(headers=headers) for each in spawned)]
    return value


class _Conversation:
    """All that a child says during one job. Its death is `EOFError`."""

    def __init__(self, child: ChildProcess, attempt: Attempt) -> None:
        self._child = child
        self._attempt = attempt
        self._requests: dict[int, trio.CancelScope] = {}

    async def until_done(self) -> Message:
        if (message := await self._receive()).kind == Kind.DONE:
            return message  # Most jobs ask for nothing, and so are spared a nursery.
        sending = trio.StrictFIFOLock()
        async with unwrapped_nursery() as nursery:
            while message.kind != Kind.DONE:
                if message.kind == Kind.REQUEST:
                    self._requests[message.request_id] = trio.CancelScope()
                    nursery.start_soon(self._answer, message, sending)
                elif scope := self._requests.get(message.request_id):
                    scope.cancel()
                message = await self._receive()
            for scope in self._requests.values():  # These are of threads that the handler left.
                scope.cancel()
        return message

    async def _receive(self) -> Message:
        while (message := await self._child.receive()).kind == Kind.REPORTS:
            for method, args in pickle.loads(message.body):
                getattr(self._attempt.open_outbox(), method)(*args)
        return message

    async def _answer(self, request: Message, sending: trio.StrictFIFOLock) -> None:
        attempt = self._attempt
        answer: outcome.Maybe[Any] = outcome.Error(ActorsError("the job's handler has ended"))
        with self._requests[request.request_id]:
            try:
                function = pickling.loads(request.body, attempt)
                answer = outcome.Value(await function(attempt.context.client._hub))
            except trio.Cancelled:
                raise
            except BaseException as error:
                answer = outcome.Error(error)
        del self._requests[request.request_id]
        async with sending:
            await self._child.answers.send(
                frame(Kind.ANSWER, _write_answer(answer, attempt), request.request_id)
            )


def _write_answer(answer: outcome.Maybe[Any], attempt: Attempt) -> bytes:
    pair = (None, answer.error) if isinstance(answer, outcome.Error) else (answer.value, None)
    try:
        return pickling.dumps(pair, attempt)
    except Exception as error:
        refusal = ConfigError(
            f"a handler in a child process gets only copies, and this has no pickle: {error}; "
            "make such an object in the child, as at the top level of the task's module"
        )
        return pickling.dumps((None, refusal))
