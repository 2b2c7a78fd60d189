"""One attempt at a job: from a claim to a call of the handler, and from that to an outcome.

Nothing here waits or touches the store, so it works wherever the handler runs.
"""

import contextvars
import inspect
import itertools
import logging
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import trio
from outcome import Value

from actors.client import blocking
from actors.client.deaths import LastError
from actors.client.links.background import Crossing
from actors.client.links.hub import Hub
from actors.client.links.link import running_library
from actors.client.sentry import Scopes
from actors.model import history
from actors.model.errors import ActorsError, ConfigError, PayloadError
from actors.model.stacks import stack_of
from actors.model.states import Phase
from actors.model.step_policy import Step
from actors.model.tags import inherit
from actors.model.work import NOTHING_UNUSUAL, Claim, Ending, NewJob, Outcome, Spawn
from actors.store.store import Store
from actors.store.workflows.requests import Request
from actors.tasks.codec import Codec
from actors.tasks.prepare import prepare, with_headers
from actors.tasks.task import AnyTask, Call
from actors.worker.handlers import failures
from actors.worker.handlers.children import BlockingChildren, Children
from actors.worker.handlers.failures import UnfitPayload
from actors.worker.handlers.logs import JobLogger
from actors.worker.handlers.outbox import Outbox, Outboxes
from actors.worker.handlers.runner import Runner
from actors.worker.handlers.stuck import StuckThreads
from actors.worker.messages import Notice
from actors.worker.workflows import endings
from actors.worker.workflows.branches.on_trio import Boundary
from actors.worker.workflows.recorder import OnAnswer, Recorder
from actors.worker.workflows.workflow import Workflow

if TYPE_CHECKING:
    from actors.client import Client, aio

T = TypeVar("T")

_SUCCESSES = (Ending.COMPLETED, Ending.SPAWNED, Ending.ABORTED, Ending.RESTARTED)


@dataclass
class WorkerContext:
    """What all the attempts of one worker share."""

    client: "Client"
    store: Store
    codec: Codec
    headers: Callable[[], Mapping[str, str]] | None
    state: Sequence[object]
    token: trio.lowlevel.TrioToken
    now: Callable[[], float]
    """trio's clock, for any thread."""
    tell_scheduler: Callable[[Notice], None]
    """For any thread."""
    is_stopping: Callable[[], bool] = lambda: False
    stuck_threads: StuckThreads = field(default_factory=StuckThreads)
    call_step_in_thread: Callable[..., Awaitable[Any]] = field(init=False, repr=False)
    """`ThreadRunner.call_step`. It is set by the dispatcher, which has the threads."""

    is_in_child = False

    @cached_property
    def recorder(self) -> Recorder:
        return Recorder(self.store, self.token)

    @cached_property
    def outboxes(self) -> Outboxes:
        return Outboxes(self.token)

    @cached_property
    def blocking_client(self) -> blocking.Client:
        return blocking.wrap(self.client)

    @cached_property
    def asyncio_client(self) -> "aio.Client":
        from actors.client import aio  # Late, so that other workers do not load asyncio.

        return aio.wrap(self.client)

    def find_state(self, kind: type[T]) -> T:
        found = [each for each in self.state if isinstance(each, kind)]
        if len(found) != 1:
            raise ConfigError(
                f"the worker's state holds {len(found)} instances of {kind.__name__}; "
                "pass exactly one in open_worker(..., state=[...])"
            )
        return found[0]

    def wait_for(self, awaitable: Awaitable[T]) -> T:
        """For any thread but trio's, where it is awaited."""
        return blocking.finish(_awaited(self.blocking_client._link.run(lambda _: awaitable)))

    def start_call(
        self, function: Callable[[Hub], Awaitable[T]], on_answer: Callable[[T | Exception], None]
    ) -> Callable[[], None]:
        """Have the worker await `function`, from any thread. Returns a way to cancel that."""

        def on_done() -> None:
            if isinstance(answer := call.answer, Value):
                on_answer(answer.value)
            elif answer and isinstance(answer.error, Exception):
                on_answer(answer.error)

        call = contextvars.Context().run(Crossing, self.client._hub, function, on_done)
        call.start()
        return call.cancel

    def send_for_run(self, attempt: "Attempt", request: Request, on_answer: OnAnswer) -> None:
        self.recorder.send(attempt, request, on_answer)

    def call_step_within(self, attempt: "Attempt", step: Step, function: Callable[[], Any]) -> Any:
        """For a handler with no event loop, whose step has a timeout."""

        async def call() -> Any:
            with trio.move_on_after(cast(float, step.timeout)) as scope:
                value = await self.call_step_in_thread(attempt, function, scope.deadline)
                return await value if inspect.isawaitable(value) else value
            raise step.timeout_error()

        return self.wait_for(call())

    def new_outbox(self, attempt: "Attempt") -> Outbox:
        return Outbox(attempt, self.outboxes)

    def take_record(self, logger: JobLogger, record: logging.LogRecord) -> None:
        """For any thread."""
        logger.keep_and_pass_on(record)


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable


class SpawnedCalls(NamedTuple):
    calls: list[Call[Any]]
    optional: bool
    headers: Mapping[str, str]


class Attempt:
    # Defaults stand on the class, since most attempts never change them.
    stopped = False
    """By a cancel, a lost lease or a shutdown, and not by its timeout."""
    abandoned = False
    has_returned = False
    started_at = -1.0  # Not yet. A test's clock begins at 0.
    outbox: Outbox | None = None
    """Once the handler has reported anything."""
    spawned: Sequence[SpawnedCalls] = ()
    scope: trio.CancelScope | None = None
    """While a trio task runs it."""
    middleware_scope: trio.CancelScope | None = None
    coroutine: Any = None
    """What a plain function returned, if that is yet to be awaited."""
    workflow: Workflow | None = None
    """Once the handler has used a step or a wait."""
    boundary: Boundary | None = None
    """While middleware is calling the handler."""
    sentry_scopes: Scopes | None = None
    uses_complete_on = False
    logger: JobLogger | None = None
    """Once the handler has asked for it."""
    batch: Sequence[Claim] = ()
    """For a batch task, the jobs whose rows the function is given."""

    def __init__(
        self, claim: Claim, task: AnyTask, runner: Runner | None, context: WorkerContext
    ) -> None:
        self.claim = claim
        self.task = task
        self.runner = runner
        """Where the handler runs, if not in trio."""
        self.context = context

    @property
    def deadline(self) -> float:
        return self.started_at + (self.claim.timeout or math.inf)

    @property
    def is_ending(self) -> bool:
        """Whether it has been told to stop, or is past its timeout."""
        return self.stopped or (bool(self.claim.timeout) and self.context.now() >= self.deadline)

    def open_workflow(self) -> Workflow:
        """For any thread."""
        workflow: Workflow = self.workflow or vars(self).setdefault("workflow", Workflow(self))
        return workflow

    def open_outbox(self) -> Outbox:
        """For any thread."""
        outbox: Outbox = self.outbox or vars(self).setdefault(
            "outbox", self.context.new_outbox(self)
        )
        return outbox

    def refuse_in_batch(self, what: str, advice: str) -> None:
        if self.task.batching:
            raise ConfigError(
                f"task {self.task.name!r} runs many jobs in one call, and so cannot {what}; "
                f"{advice}"
            )

    def call_handler(self) -> Any:
        """Call the function of the job's phase. For an async one this gives a coroutine."""
        return self.call_with(*self.read_call())

    def call_with(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            if self.workflow and self.workflow.run and not running_library():
                blocking.finish(self.workflow.run.wind_down(None))

    def read_call(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        claim = self.claim
        try:
            if claim.phase:
                return self._later_phase()
            args, kwargs = self.task.parameters.read(claim.arguments or "", self.context.codec)
        except PayloadError as error:
            raise failures.unfit_arguments(error) from None
        return self.task.function, args, kwargs

    def _later_phase(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        task, claim, codec = self.task, self.claim, self.context.codec
        what = f"task {task.name!r}: the value of its first phase"
        value = codec.read_result(claim.value or "", task.value_type, what)
        function = task.function_of(claim.phase)
        if function is None:
            raise self._missing_function(claim)
        if claim.phase == Phase.ABORT:
            return function, (value,), {}
        return function, (value, self._children_for(function)), {}

    def _missing_function(self, claim: Claim) -> PayloadError:
        phase = Phase(claim.phase).name.lower()
        return PayloadError(
            f"task {self.task.name!r} no longer has the {phase} function that this job needs"
        )

    def _children_for(self, finalize: Callable[..., Any]) -> Children[Any] | BlockingChildren[Any]:
        """The job's children, in the calling style of the place where `finalize` runs."""
        context, parent = self.context, (self.claim.id, self.task.child_type)
        if not inspect.iscoroutinefunction(finalize):
            return BlockingChildren(Children(context.blocking_client._async, *parent))
        in_asyncio = self.task.policy.runs_in == "asyncio"
        return Children(context.asyncio_client if in_asyncio else context.client, *parent)

    # Outcomes

    def returned(self, value: Any) -> Outcome:
        self.has_returned = True
        claim, task = self.claim, self.task
        if self.workflow and self.workflow.end_run(None).overrules:
            return endings.overruled(self, None)
        if (phase := claim.phase) and phase == Phase.ABORT:
            return self.outcome(Ending.ABORTED)
        kind = task.result_type if phase else task.value_type
        try:
            result = self.context.codec.write_result(value, kind, task.name)
        except PayloadError as error:
            return self.raised(UnfitPayload(str(error)))
        if not phase and (self.spawned or task.policy.finalize):
            return self._spawned(result)
        return self.outcome(Ending.COMPLETED, result)

    def raised(self, error: BaseException, *, cancelled: bool = False) -> Outcome:
        """`cancelled` says that the handler had been asked to stop, whatever for."""
        self.has_returned = True
        try:
            is_overruled = self.workflow and self.workflow.end_run(error).overrules
            if self.abandoned:
                return self.outcome(Ending.ABANDONED)
            if cancelled and self.stopped:
                # What a handler raises as it is torn down is not a failure of the job.
                return self.outcome(Ending.RELEASED)
            if is_overruled:
                return endings.overruled(self, error)
            cause = failures.without(error, trio.Cancelled) if cancelled else error
            if cause is None:
                cause = self.timeout_error().with_traceback(error.__traceback__)
            return self._failed(cause)
        except Exception as trouble:  # The error is the handler's, and may break any rule.
            return self._failed(trouble)
        finally:
            failures.release_frames(error)

    def _failed(self, cause: BaseException) -> Outcome:
        if self.workflow or not isinstance(cause, Exception):
            return endings.failed_or_restarted(self, cause)
        failed = failures.judge(self.outcome(Ending.FAILED), cause, self.task.policy.retry)
        return self.keep_if_last(failed, cause)

    def keep_if_last(self, outcome: Outcome, error: BaseException) -> Outcome:
        """The error that is to end a job is logged when the job is dead."""
        if outcome.failure and outcome.delay is None and outcome.claim.phase != Phase.ABORT:
            stacks = [(each, stack_of(each)) for each in failures.related_errors(error)]
            last = LastError(stacks, outcome.claim, self.sentry_scopes)
            self.context.client._hub.last_errors.keep(outcome.claim.id, last)
        return outcome

    def outcome(self, ending: Ending, result: str | None = None) -> Outcome:
        duration = self.context.now() - self.started_at if self.started_at >= 0 else 0.0
        run_end, report = self.workflow.for_outcome() if self.workflow else None, None
        if self.outbox:
            changes = run_end.changes if run_end else None
            report = self.outbox.close(changes, has_succeeded=ending in _SUCCESSES)
        fields = self.claim, ending, result, report, duration
        outcome = tuple.__new__(Outcome, fields + NOTHING_UNUSUAL)  # Faster, and every job has one.
        if run_end:
            outcome = outcome._replace(run_end=run_end)
        return outcome._replace(may_be_locked=True) if self.uses_complete_on else outcome

    def timeout_error(self) -> TimeoutError:
        return TimeoutError(f"the attempt timed out after {self.claim.timeout or 0:g} s")

    def _spawned(self, result: str) -> Outcome:
        policy, children, failure = self.task.policy, [], None
        try:
            children = self._children()
        except ActorsError as error:
            failure = history.describe(error)
        spawn = Spawn(children, bool(policy.finalize), bool(policy.abort))
        return self.outcome(Ending.SPAWNED, result)._replace(spawn=spawn, failure=failure)

    def _children(self) -> list[NewJob]:
        # One batch, so that a child may depend on one from another spawn.
        calls = [call for each in self.spawned for call in each.calls]
        jobs = iter(prepare(calls, self.context.codec))
        children: list[NewJob] = []
        for each in self.spawned:
            own = with_headers(list(itertools.islice(jobs, len(each.calls))), each.headers)
            if each.optional:
                own = [job._replace(placement=job.placement._replace(optional=1)) for job in own]
            children += own
        return inherit(children, self.claim.tags)
