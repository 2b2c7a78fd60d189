"""One attempt at a job: from a claim to a call of the handler, and from that to an outcome.

Nothing here waits or touches the store, so it works wherever the handler runs.
"""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import trio

from actors.client import blocking
from actors.client.deaths import LastError
from actors.client.links.link import running_library
from actors.client.sentry import Scopes
from actors.model import history
from actors.model.errors import ActorsError, ConfigError, PayloadError, Suspended
from actors.model.stacks import stack_of
from actors.model.states import Phase
from actors.model.tags import inherit
from actors.model.work import NOTHING_UNUSUAL, Claim, Ending, NewJob, Outcome, Spawn
from actors.tasks.prepare import prepare, with_headers
from actors.tasks.steering import Restart
from actors.tasks.task import AnyTask, Call
from actors.worker.attempts import failures
from actors.worker.attempts.failures import UnfitPayload
from actors.worker.attempts.state import AttemptState, WorkerContext
from actors.worker.handlers.children import BlockingChildren, Children
from actors.worker.handlers.logs import JobLogger
from actors.worker.handlers.restart import read_restart

if TYPE_CHECKING:
    from actors.worker.handlers.thread_control import Interruptible
    from actors.worker.workflows.workflow import Workflow

_SUCCESSES = (Ending.COMPLETED, Ending.SPAWNED, Ending.ABORTED, Ending.RESTARTED)


class OnOutcomes(Protocol):
    """Takes outcomes, on the event loop. `ctrl_c` says that one was cut short by a real Ctrl-C."""

    def __call__(self, outcomes: list[Outcome], ctrl_c: bool = False) -> None: ...


class Runner(Protocol):
    """A place, other than trio itself, where handlers run.

    A handler is to stop once its attempt `is_ending`, or its `call` is cancelled.
    """

    def start(self, attempts: "list[Attempt]") -> None:
        """Run whole attempts, with no trio task for each, and report their outcomes."""

    async def call(self, attempt: "Attempt") -> Any:
        """Run only the handler, for a trio task that sees to middleware."""

    def stop(self, attempt: "Attempt") -> None:
        """Told that an attempt has become `stopped`."""

    def time_out(self, attempt: "Attempt") -> None:
        """Told that an attempt which it was given to `start` has passed its timeout."""

    def close(self) -> None:
        """Wait for no more handlers. An attempt whose handler runs on is `abandoned`."""


class SpawnedCalls(NamedTuple):
    calls: list[Call[Any]]
    optional: bool
    headers: Mapping[str, str]


class Attempt(AttemptState):
    abandoned = False
    is_overdue = False
    """Once its runner has been told of its timeout."""
    waits_in: trio.lowlevel.Task | None = None
    """The trio task that runs it, once it has had to wait."""
    thread: "Interruptible | None" = None
    """If a thread runs all of it, and it has a timeout."""
    spawned: Sequence[SpawnedCalls] = ()
    middleware_scope: trio.CancelScope | None = None
    coroutine: Any = None
    """What a plain function returned, if that is yet to be awaited."""
    workflow: "Workflow | None" = None
    """Once the handler has used a step or a wait."""
    sentry_scopes: Scopes | None = None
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

    def open_workflow(self) -> "Workflow":
        """For any thread."""
        if self.workflow:
            return self.workflow
        from actors.worker.workflows import workflow  # Late, since many workers have none.

        opened: Workflow = vars(self).setdefault("workflow", workflow.Workflow(self))
        return opened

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
            return self._overruled(None)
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
                return self._overruled(error)
            cause = failures.without(error, trio.Cancelled) if cancelled else error
            if cause is None:
                cause = self.timeout_error().with_traceback(error.__traceback__)
            return self._failed(cause)
        except Exception as trouble:  # The error is the handler's, and may break any rule.
            return self._failed(trouble)
        finally:
            failures.release_frames(error)

    def _overruled(self, error: BaseException | None) -> Outcome:
        """For a run of which nothing that the handler returned or raised counts."""
        ending = self.open_workflow().so_far
        if ending.fault:
            return self._dead(error or ending.fault, ending.fault)
        if ending.waits:
            return self.outcome(Ending.SUSPENDED)
        if self.stopped:
            return self.outcome(Ending.RELEASED)
        trace = error.__traceback__ if error else None
        return self._failed(ending.trouble or self.timeout_error().with_traceback(trace))

    def _failed(self, cause: BaseException) -> Outcome:
        if not isinstance(cause, Exception):
            cause = failures.without(cause, Suspended, trio.Cancelled) or cause
            if (others := failures.without(cause, Restart)) is None:
                return self._restarted(cast(Restart, failures.leaves(cause)[0]).call)
            cause = others
        failed, retry = self.outcome(Ending.FAILED), self.task.policy.retry
        failed = failures.judge(failed, cause, retry, has_progressed=self.has_progressed)
        if self.workflow:
            failed = self.workflow.without_needless_retry(failed, cause)
        return self.keep_if_last(failed, cause)

    def _restarted(self, call: Call[object]) -> Outcome:
        try:
            arguments, delay = read_restart(call, self)
        except (ConfigError, PayloadError) as error:
            return self._dead(error, error)
        return self.outcome(Ending.RESTARTED, arguments)._replace(delay=delay)

    def _dead(self, error: BaseException, cause: BaseException) -> Outcome:
        failure = history.describe(error, cause)
        return self.keep_if_last(self.outcome(Ending.FAILED)._replace(failure=failure), error)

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
