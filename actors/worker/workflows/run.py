"""One run of a workflow's handler: which steps it may take, and what they give back."""

import contextlib
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

import trio

from actors.client.results import result_of
from actors.model import history
from actors.model.errors import (
    ActorsError,
    ConfigError,
    JobCancelled,
    JobFailed,
    JobLost,
    PayloadError,
)
from actors.model.states import Phase
from actors.model.steps import (
    CALLED,
    Step,
    StepKey,
    StepKind,
    StepState,
    receive_name,
    shown_name,
)
from actors.model.streams import OUTSIDE
from actors.model.tags import inherit
from actors.model.work import Ending, NewJob, Outcome
from actors.store.jobs.find import End
from actors.store.workflows.completion import Completion
from actors.tasks.call import Call, prepare
from actors.worker.handlers import failures
from actors.worker.workflows.journal import Journal
from actors.worker.workflows.races import Races
from actors.worker.workflows.suspension import Suspended, Suspension

if TYPE_CHECKING:
    from actors.worker.handlers.attempt import Attempt

T = TypeVar("T")

# Only while another branch keeps the job running. A suspended job is never polled.
_LOOK_AGAIN_SECONDS = 1.0


class Used(NamedTuple):
    """How far a run has come: the names it has used, and how often it has made each receive."""

    names: frozenset[str] = frozenset()
    turns: tuple[str, ...] = ()


class Run:
    """It lives on the worker's trio loop, wherever the handler runs."""

    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self._claim, self._codec = attempt.claim, attempt.context.codec
        self._clock = attempt.context.store.clock
        self._journal = Journal(attempt.context.store, attempt.claim, self._is_to_stop)
        in_threads = attempt.task.places[attempt.claim.phase] in ("thread", "process")
        self._suspension = Suspension(self._clock, in_threads=in_threads)
        # One at a time, or a receive would take a signal in the very commit that lost it its race.
        self._taking_signal = trio.Lock()
        self._names: set[str] = set()
        self._turns: Counter[str] = Counter()
        self._signals_awaited: set[str] = set()
        self._call_of_failed_child: dict[int, StepKey] = {}
        self._fault: ActorsError | None = None  # It ends the job, even if the handler catches it.
        self.has_caught_up = False
        """Whether the handler has come as far as earlier runs did."""
        self.began_afresh = False
        """Whether it is known that no earlier run left a step."""

    @cached_property
    def _races(self) -> Races:
        """Only once the journal is loaded."""
        return Races(self._suspension, self._journal.stored())

    @cached_property
    def _last_ordinal(self) -> int:
        """Of the steps that earlier runs stored. Only once the journal is loaded."""
        return max((step.ordinal for step in self._journal.stored()), default=0)

    def used(self) -> Used:
        return Used(frozenset(self._names), tuple(self._turns.elements()))

    def go_back_to(self, used: Used) -> None:
        """Let the steps since then be asked for again. A suspension or a fault still stands."""
        self._names, self._turns = set(used.names), Counter(used.turns)
        self._journal.read_again()
        vars(self).pop("_races", None)

    # Steps

    async def begin_step(self, name: str, kind: Any) -> tuple[bool, Any]:
        """Whether it is stored, and its value. If not, `end_step` or `abandon_step` must follow."""
        key = await self._use_name(name)
        self._suspension.begin_work()
        try:
            if (step := await self._find(key, StepKind.STEP)) is None:
                return False, None
        except BaseException:
            await self.abandon_step(name)
            raise
        self._suspension.end_work()
        self._races.note_returned(step)
        return True, self._decode(step, kind)

    async def end_step(self, name: str, kind: Any, value: Any) -> Any:
        """Store the value, and return it as later runs will get it."""
        step = self._journal.new(StepKey(self._claim.phase, name), StepKind.STEP)
        try:
            text, copy = self._codec.write_and_copy(value, kind, "its result")
            self._journal.check_room(len(text))
            await self._journal.save(step._replace(state=StepState.DONE.value, value=text))
        except (PayloadError, JobLost) as error:
            self._fail_at(step, error)
        finally:
            self._suspension.end_work()
        return copy

    async def abandon_step(self, name: str) -> None:
        """Nothing was stored, so the handler may try again under the same name."""
        self._names.discard(name)
        self._suspension.end_work()

    async def call_in_thread(self, function: Callable[[], Any]) -> Any:
        return await self._attempt.context.call_step_in_thread(self._attempt, function)

    # Waits

    async def sleep(self, name: str, seconds: float | None, until: float | None) -> None:
        await self._wait(await self._use_name(name), StepKind.SLEEP, seconds, until)

    async def receive(
        self, names: Sequence[str], kind: Any, timeout: float | None
    ) -> tuple[str, Any]:
        # Counted first: the loser of a race has its place, however early it is cancelled.
        self._turns[name := receive_name(names)] += 1
        key = StepKey(self._claim.phase, name, self._turns[name])
        await self._check_can_go_on()
        if shared := self._signals_awaited.intersection(names):
            self._fail(ConfigError(f"two receives are waiting for {min(shared)!r} at once"))
        self._signals_awaited.update(names)
        try:
            while True:
                wait = await self._wait(key, StepKind.RECEIVE, timeout)
                if wait.signal is None:
                    raise TimeoutError(f"no signal {' or '.join(map(repr, names))} came in time")
                fits, value = await self._accept(wait, kind)
                if fits:
                    return wait.signal, value
        finally:
            self._signals_awaited.difference_update(names)

    async def _accept(self, wait: Step, kind: Any) -> tuple[bool, Any]:
        """Whether the signal fits, and its value.

        One that does not fit ends the job. If it still does not after a replay, the fault was the
        signal's and not the code's, and the receive waits for the next.
        """
        was_refused = wait.state == StepState.REFUSED
        try:
            value = self._codec.read_result(wait.value or "", kind, "its value")
        except PayloadError as error:
            if was_refused:
                empty = wait._replace(ended_at=None, signal=None, value=None)
                await self._journal.save(empty._replace(state=StepState.OPEN.value))
                return False, None
            if not self._journal.has_later_steps(wait):
                await self._journal.save(wait._replace(state=StepState.REFUSED.value))
            self._fail_at(wait, error)
        if was_refused:
            await self._journal.save(wait._replace(state=StepState.DONE.value))
        return True, value

    async def call_many(self, name: str, calls: list[Call[Any]]) -> list[Any]:
        key = await self._use_name(name)
        if not calls:
            return []
        wait = await self._wait(key, StepKind.CALL, calls=calls)
        try:
            if (stored := len(json.loads(wait.child_ids or ""))) != len(calls):
                raise ConfigError(f"it was stored with {stored} calls, and now has {len(calls)}")
            ends = map(End._make, json.loads(wait.value or ""))
            return [
                result_of(end, self._codec, call.task.result_type)
                for end, call in zip(ends, calls, strict=True)
            ]
        except (JobFailed, JobCancelled) as error:
            self._call_of_failed_child[error.job_id] = key
            raise
        except (ConfigError, PayloadError) as error:
            self._fail_at(wait, error)

    async def _wait(
        self,
        key: StepKey,
        kind: StepKind,
        seconds: float | None = None,
        until: float | None = None,
        calls: list[Call[Any]] | None = None,
    ) -> Step:
        """The wait once it has ended. Until then, this raises `Suspended`."""
        if key.phase != Phase.RUN:
            self._fail(ConfigError(f"finalize and abort can take steps, but cannot {kind}"))
        began = self._clock.now()
        while (wait := await self._look_at(key, kind, seconds, until, calls or [])).is_open:
            if not self._suspension.has_branches:
                self._suspension.has_branches = self._journal.has_steps_beside(wait)
            # On virtual time the looks thin out, so that a step of a day takes few.
            pause = max(_LOOK_AGAIN_SECONDS, (self._clock.now() - began) / 50)
            pause = min(pause, self._clock.poll_interval(_LOOK_AGAIN_SECONDS))
            await self._suspension.park(key, pause)
        return wait

    async def _look_at(
        self,
        key: StepKey,
        kind: StepKind,
        seconds: float | None,
        until: float | None,
        calls: list[Call[Any]],
    ) -> Step:
        """The wait as it now stands. One that is new is stored."""
        async with contextlib.AsyncExitStack() as stack:
            self._suspension.begin_work()
            stack.callback(self._suspension.end_work)
            wait = await self._find(key, kind)
            races = self._races
            stack.callback(races.forget, key)
            if wait is None or wait.is_open:
                if kind == StepKind.RECEIVE:
                    await stack.enter_async_context(self._taking_signal)
                await races.let_earlier_go_first(wait)
                if self._attempt.has_returned:  # A task or thread that the handler left behind.
                    raise Suspended
                if wait is None:
                    new = self._journal.new(key, kind)._replace(due_at=until)
                    wait = await self._check(new, seconds, self._children(calls))
                else:
                    wait = await self._check(wait, None, ())
                if wait.is_open:
                    return wait
                races.note_over(wait)
                if self._suspension.has_branches:  # Others may have ended in the same commit.
                    await trio.lowlevel.checkpoint()
            await races.let_earlier_go_first(wait)
            races.note_returned(wait)
            return wait

    async def wait_in_branch(self, method: Callable[..., Awaitable[T]], *args: Any) -> T:
        self._suspension.has_branches = True
        return await method(self, *args)

    async def _check(self, wait: Step, seconds: float | None, children: Sequence[NewJob]) -> Step:
        try:
            wait = await self._journal.check(wait, seconds, children)
            self._journal.check_room(more_steps=0)
        except (PayloadError, JobLost) as error:
            self._fail_at(wait, error)
        return wait

    def _children(self, calls: list[Call[Any]]) -> list[NewJob]:
        jobs = prepare(calls, self._codec, self._attempt.context.headers) if calls else []
        jobs = inherit(jobs, self._claim.tags)
        return [job._replace(placement=job.placement._replace(optional=CALLED)) for job in jobs]

    async def prepare_completion(self, result: Any) -> Completion:
        self._raise_if_over()
        attempt, task = self._attempt, self._attempt.task
        text = self._codec.write_result(result, task.result_type, task.name)
        attempt.uses_complete_on = True
        report = attempt.outbox.report(succeeded=OUTSIDE) if attempt.outbox else None
        return Completion(self._claim.id, self._claim.origin, text, report)

    # Rules

    async def _use_name(self, name: str) -> StepKey:
        await self._check_can_go_on()
        if name in self._names:
            self._fail(
                ConfigError(
                    f"the name {name!r} is used twice in one run; give each step, sleep and call "
                    f'its own, as in f"{name}-{{n}}" in a loop'
                )
            )
        self._names.add(name)
        return StepKey(self._claim.phase, name)

    async def _check_can_go_on(self) -> None:
        self._raise_if_over()
        if self._attempt.uses_complete_on:
            raise ConfigError("no step or wait can follow complete_on(), which ends the job")
        await trio.lowlevel.checkpoint_if_cancelled()

    def _raise_if_over(self) -> None:
        attempt = self._attempt
        # Nothing else stops a thread, and between two steps is the best place to.
        if attempt.stopped and attempt.task.places[self._claim.phase] == "thread":
            self._suspension.waits = self._suspension.waits or ()
        if self._suspension.waits is not None:
            raise Suspended
        if self._fault:
            raise type(self._fault)(*self._fault.args)
        if attempt.has_returned:
            raise ConfigError("this attempt has ended, so it can take no more steps")

    def _is_to_stop(self) -> bool:
        attempt = self._attempt
        return attempt.stopped or attempt.has_returned or attempt.context.now() > attempt.deadline

    async def _find(self, key: StepKey, kind: StepKind) -> Step | None:
        step = await self._journal.find(key)
        self._suspension.replayed += step is not None
        self.began_afresh = not self._last_ordinal
        self.has_caught_up |= step is None or step.ordinal >= self._last_ordinal
        if step and step.kind != kind:
            self._fail(ConfigError(f"{key.name!r} was stored as a {step.kind}, not a {kind}"))
        if step is None:
            try:
                self._journal.check_room()
            except PayloadError as error:
                self._fail_at(self._journal.new(key, kind), error)
        return step

    def _decode(self, step: Step, kind: Any) -> Any:
        try:
            return self._codec.read_result(step.value or "", kind, "its stored result")
        except PayloadError as error:
            self._fail_at(step, error)

    def _fail_at(self, step: Step, error: ActorsError) -> NoReturn:
        self._fail(type(error)(f"{step.kind} {shown_name(step.kind, step.name)!r}: {error}"))

    def _fail(self, error: ActorsError) -> NoReturn:
        self._fault = self._fault or type(error)(*error.args)
        raise error from None

    # Outcomes

    def overrule(self, error: BaseException | None) -> Outcome | None:
        """The attempt's outcome, if that is not for the handler's value or error to decide."""
        attempt, waits = self._attempt, self._suspension.waits
        if self._fault:
            failure = history.describe(error or self._fault, self._fault)
            return attempt.outcome(Ending.FAILED)._replace(failure=failure)
        if waits is None or (error and failures.without(error, Suspended, trio.Cancelled)):
            return None
        return attempt.outcome(Ending.SUSPENDED if waits else Ending.RELEASED)._replace(steps=waits)

    def blame_calls(self, failed: Outcome, error: BaseException) -> Outcome:
        """Another attempt would only get a child's failure again, so there is none."""
        calls, is_uncaught = set(), False
        for leaf in failures.leaves(error):
            for each in (leaf, leaf.__cause__):
                ended = isinstance(each, JobFailed | JobCancelled)
                if ended and (call := self._call_of_failed_child.get(getattr(each, "job_id", 0))):
                    calls.add(call)
                    is_uncaught |= each is leaf
        if not calls or failed.ending is not Ending.FAILED:
            return failed
        failed = failed._replace(steps=tuple(sorted(calls)))
        return failed._replace(delay=None, unhealthy=False) if is_uncaught else failed
