"""What a task's policy makes of an exception: a retry, a snooze, a pause or the end."""

import signal
import time
from collections.abc import Iterator
from typing import Literal

from actors.model import history, validation
from actors.model.errors import ActorsError, PayloadError
from actors.model.limit import Limit
from actors.model.limiter import Scope
from actors.model.policy import Retry
from actors.model.records import moment
from actors.model.resets import Resets
from actors.model.work import Ending, Origin, Outcome, Pause
from actors.tasks.steering import GiveUp, RetryAfter, Snooze
from actors.tasks.unknown import names_something_unknown


class UnfitPayload(PayloadError):
    """An error about the job's own payload, which another attempt would only repeat."""


class TooNew(UnfitPayload):
    """The arguments may be for newer code than this worker's."""


class ProcessDied(ActorsError):
    """The child process that was to run the handler. That spends no attempt."""

    def __init__(self, fate: str, ending: Ending = Ending.CRASHED) -> None:
        super().__init__(fate)
        self.ending = ending


def unfit_arguments(error: PayloadError) -> UnfitPayload:
    return (TooNew if names_something_unknown(error) else UnfitPayload)(str(error))


def judge(
    failed: Outcome, error: BaseException, retry: Retry, *, has_progressed: bool = False
) -> Outcome:
    """Fill in the outcome of an attempt that raised `error`."""
    errors = leaves(error)
    for each in errors:
        if isinstance(each, UnfitPayload):
            ending = Ending.TOO_NEW if isinstance(each, TooNew) else Ending.FAILED
            return failed._replace(ending=ending, failure=history.describe(PayloadError(each)))
        if isinstance(each, ProcessDied):
            return failed._replace(ending=each.ending)
    snoozes = [validation.seconds("Snooze", x.seconds) for x in errors if isinstance(x, Snooze)]
    if not (causes := [each for each in errors if not isinstance(each, Snooze)]):
        return failed._replace(ending=Ending.SNOOZED, delay=max(snoozes))
    failure = history.describe(error, causes[0] if len(causes) == 1 else None)
    if any(isinstance(each, GiveUp) for each in causes):
        return failed._replace(failure=failure)

    claim, pause = failed.claim, None
    earlier = 0 if has_progressed else claim.failures
    if earlier and claim.resets:
        earlier = Resets.read(claim.resets).failures_that_count(claim.phase, earlier)
    asked = _asked_delay(causes, claim.origin.claimed_at + failed.duration)
    delay = retry.delay(earlier + 1, asked)
    if pauses := {each.pause for each in causes if isinstance(each, RetryAfter) and each.pause}:
        pause = Pause(_scopes(pauses, claim.origin), delay if asked is None else retry.floor(asked))
    return failed.failed_with(
        failure, delay if _retries(causes, retry, earlier + 1) else None, pause
    )


def delay_before_retry(error: BaseException, retry: Retry, failures: int) -> float | None:
    """For a step that has a retry of its own. None if it is not to be tried again."""
    causes = leaves(error)
    if any(isinstance(each, GiveUp) for each in causes) or not _retries(causes, retry, failures):
        return None
    return retry.delay(failures, _asked_delay(causes, time.time()))


def _asked_delay(causes: list[BaseException], now: float) -> float | None:
    asking = [each for each in causes if isinstance(each, RetryAfter)]
    waits = [RetryAfter.seconds(each, moment(now)) for each in asking]  # A subclass may hide it.
    return max((wait for wait in waits if wait is not None), default=None)


def _retries(causes: list[BaseException], retry: Retry, failures: int) -> bool:
    is_covered = all(isinstance(each, RetryAfter) or retry.covers(each) for each in causes)
    return is_covered and failures < retry.attempts


def _scopes(pauses: set[Literal["task", "key"] | Limit], origin: Origin) -> frozenset[Scope]:
    limits = [each for each in pauses if isinstance(each, Limit)]
    scopes = {Scope.of_limit(x.name, origin.key if x.per_key else "") for x in limits}
    if len(limits) < len(pauses):
        scopes.add(Scope("", origin.limited_as, "" if "task" in pauses else origin.key))
    return frozenset(scopes)


def without(error: BaseException, *kinds: type[BaseException]) -> BaseException | None:
    """What else went wrong as an error of these kinds unwound the handler."""
    group = error if isinstance(error, BaseExceptionGroup) else BaseExceptionGroup("", [error])
    _, rest = group.split(kinds)
    return rest if rest is None or error is group else error


def is_ctrl_c(error: BaseException) -> bool:
    """Whether a signal raised it. A handler's own `KeyboardInterrupt` is only its failure."""
    if isinstance(error, Exception):
        return False
    handler = signal.getsignal(signal.SIGINT)
    handler_code = getattr(handler, "__code__", None)
    for each in related_errors(error):
        entry = each.__traceback__ if isinstance(each, KeyboardInterrupt) else None
        while entry and entry.tb_next:
            entry = entry.tb_next
        if entry and entry.tb_frame.f_code is handler_code:
            return True
    return False


def release_frames(error: BaseException) -> None:
    """Free a failed handler's locals now. An error that one of them holds would keep them all."""
    for each in related_errors(error):
        BaseException.with_traceback(each, None)


def related_errors(error: BaseException) -> Iterator[BaseException]:
    """The error, with its causes, contexts and members, however deep."""
    seen, stack = {id(error)}, [error]
    while stack:
        yield (each := stack.pop())
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in (each.__cause__, each.__context__, *members):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                stack.append(other)


def leaves(error: BaseException) -> list[BaseException]:
    """The errors themselves, out of the groups that a handler's nurseries put round them."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves(each)]
    return [error]


def no_signal(names: list[str]) -> TimeoutError:
    return TimeoutError(f"no signal {' or '.join(map(repr, names))} came in time")
