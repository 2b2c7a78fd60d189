"""The outcome of a workflow's attempt, where its history has a say in that."""

from typing import TYPE_CHECKING

import trio

from actors.model import history
from actors.model.errors import ConfigError, PayloadError
from actors.model.states import Phase
from actors.model.steps import RunEnd
from actors.model.work import Ending, Outcome
from actors.tasks.prepare import prepare
from actors.tasks.steering import Restart, RetryAfter, Snooze
from actors.tasks.task import Call
from actors.worker.handlers import failures
from actors.worker.workflows.conclusion import Conclusion
from actors.worker.workflows.tickets import Suspended

if TYPE_CHECKING:
    from actors.worker.handlers.attempt import Attempt

_USE_A_SLEEP = (
    "another attempt would only meet the same stored failure; "
    "to wait and try again, use job.sleep and take the step again"
)
_KEPT_BY_RESTART = {"queue": "queue", "key": "key", "rank": "priority", "timeout": "timeout"}


def overruled(attempt: "Attempt", error: BaseException | None) -> Outcome:
    """For a run of which nothing that the handler returned or raised counts."""
    ending = attempt.open_workflow().so_far
    if ending.fault:
        return _dead(attempt, error or ending.fault, ending.fault)
    if ending.waits:
        return attempt.outcome(Ending.SUSPENDED)
    if attempt.stopped:
        return attempt.outcome(Ending.RELEASED)
    trace = error.__traceback__ if error else None
    return failed_or_restarted(
        attempt, ending.trouble or attempt.timeout_error().with_traceback(trace)
    )


def failed_or_restarted(attempt: "Attempt", error: BaseException) -> Outcome:
    error = failures.without(error, Suspended, trio.Cancelled) or error
    if (cause := failures.without(error, Restart)) is None:
        restart = failures.leaves(error)[0]
        assert isinstance(restart, Restart)
        return _restarted(attempt, restart.call)

    failed, workflow = attempt.outcome(Ending.FAILED), attempt.workflow
    has_progressed = bool(workflow and workflow.has_progressed)
    judged = failures.judge(failed, cause, attempt.task.policy.retry, has_progressed=has_progressed)
    ending = workflow.so_far if workflow else Conclusion()
    if ending.blamed and judged.ending in (Ending.FAILED, Ending.SNOOZED):
        failure = judged.failure or history.describe(cause, failures.leaves(cause)[0])
        if any(isinstance(each, Snooze | RetryAfter) for each in failures.leaves(cause)):
            failure = failure._replace(message=f"{failure.message}: {_USE_A_SLEEP}")
        judged = judged._replace(
            ending=Ending.FAILED,
            failure=failure,
            delay=None,
            unhealthy=judged.unhealthy and not ending.is_childs_failure,
            run_end=(failed.run_end or RunEnd())._replace(blamed=ending.blamed),
        )
    return attempt.keep_if_last(judged, cause)


def _restarted(attempt: "Attempt", call: Call[object]) -> Outcome:
    claim, context = attempt.claim, attempt.context
    try:
        if call.task.name != attempt.task.name or claim.phase != Phase.RUN:
            raise ConfigError(
                f"Restart is for a handler, and takes a call of its own task, {attempt.task.name!r}"
            )
        own = claim.origin._asdict() | {"timeout": claim.timeout}
        for field, option in _KEPT_BY_RESTART.items():
            if getattr(call._placement, field) not in (
                own[field],
                getattr(call.task._placement, field),
            ):
                raise ConfigError(f"Restart cannot change a job's {option}; enqueue a new job")
        [job] = prepare([call.options(key=claim.origin.key or None)], context.codec)
    except (ConfigError, PayloadError) as error:
        return _dead(attempt, error, error)
    delay = job.placement.delay
    if job.placement.run_at is not None:
        delay = max(job.placement.run_at - context.store.clock.date(), 0.0)
    return attempt.outcome(Ending.RESTARTED, job.arguments)._replace(delay=delay)


def _dead(attempt: "Attempt", error: BaseException, cause: BaseException) -> Outcome:
    failure = history.describe(error, cause)
    return attempt.keep_if_last(attempt.outcome(Ending.FAILED)._replace(failure=failure), error)
