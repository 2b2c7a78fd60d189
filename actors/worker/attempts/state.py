"""The state of one attempt, and what all the attempts of a worker share."""

import contextvars
import inspect
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import trio
from outcome import Value

from actors.client import blocking
from actors.client.links.background import Crossing
from actors.client.links.hub import Hub
from actors.model.errors import ConfigError
from actors.model.resets import Resets
from actors.model.step_policy import Step
from actors.model.steps import Changes
from actors.model.work import Claim
from actors.tasks.task import AnyTask
from actors.worker.attempts.outbox import Outbox, Outboxes
from actors.worker.messages import Notice

if TYPE_CHECKING:
    from actors.client import Client, aio

T = TypeVar("T")


class WorkerContext:
    """What all the attempts of one worker share."""

    is_in_child = False
    call_step_in_thread: Callable[..., Awaitable[Any]]
    """`ThreadRunner.call_step`. It is set by the dispatcher, which has the threads."""

    def __init__(
        self,
        client: "Client",
        state: Sequence[object],
        tell_scheduler: Callable[[Notice], None],
        is_stopping: Callable[[], bool],
    ) -> None:
        self.client, self.store = client, client._store
        self.codec, self.headers = client._codec, client._headers
        self.state = state
        self.is_stopping = is_stopping
        self.token = trio.lowlevel.current_trio_token()
        # These two are for any thread.
        self.now: Callable[[], float] = trio.lowlevel.current_clock().current_time
        self.tell_scheduler = tell_scheduler

    @cached_property
    def outboxes(self) -> Outboxes:
        return Outboxes(self.token, self.store.clock.date)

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

    def call_step_within(
        self, attempt: "AttemptState", step: Step, function: Callable[[], Any]
    ) -> Any:
        """For a handler with no event loop, whose step has a timeout."""

        async def call() -> Any:
            with trio.move_on_after(cast(float, step.timeout)) as scope:
                value = await self.call_step_in_thread(attempt, function, scope.deadline)
                return await value if inspect.isawaitable(value) else value
            raise step.timeout_error()

        return self.wait_for(call())

    def new_outbox(self, attempt: "AttemptState") -> Outbox:
        return Outbox(attempt, self.outboxes)


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable


class Boundary(NamedTuple):
    """Where a handler begins, in a task that also runs our code and perhaps middleware."""

    scope: trio.CancelScope | None
    nurseries: int = 0
    """How many the task already had."""


class AttemptState:
    claim: Claim
    task: AnyTask
    context: WorkerContext

    # Defaults stand on the class, since most attempts never change them.
    stopped = False
    """By a cancel, a lost lease or a shutdown, and not by its timeout."""
    has_returned = False
    started_at = -1.0  # Not yet. A test's clock begins at 0.
    outbox: Outbox | None = None
    """Once the handler has reported anything."""
    scope: trio.CancelScope | None = None
    """While a trio task runs it."""
    boundary: Boundary | None = None
    """While middleware is calling the handler."""
    uses_complete_on = False
    has_caught_up = False
    """Whether a workflow has come as far as earlier attempts did."""
    began_afresh = False
    """Whether it is known that no earlier attempt left an entry."""
    has_progressed = False

    @property
    def deadline(self) -> float:
        return self.started_at + (self.claim.timeout or math.inf)

    @property
    def is_ending(self) -> bool:
        """Whether it has been told to stop, or is past its timeout."""
        return self.stopped or (bool(self.claim.timeout) and self.context.now() >= self.deadline)

    def open_outbox(self) -> Outbox:
        """For any thread."""
        outbox: Outbox = self.outbox or vars(self).setdefault(
            "outbox", self.context.new_outbox(self)
        )
        return outbox

    def timeout_error(self) -> TimeoutError:
        return TimeoutError(f"the attempt timed out after {self.claim.timeout or 0:g} s")

    def note_progress(self, changes: Changes) -> Changes:
        """Progress forgives the failures before it."""
        self.has_progressed, claim = True, self.claim
        if not claim.failures:
            return changes
        resets = Resets.read(claim.resets)._replace(
            forgiven=claim.failures, forgiven_in=claim.phase
        )
        return (
            changes if resets.write() == claim.resets else changes._replace(resets=resets.write())
        )

    def note_caught_up(self, began_afresh: bool = False) -> None:
        if not self.has_caught_up:
            self.has_caught_up, self.began_afresh = True, began_afresh
            if self.context.is_in_child:  # The worker has the job's log.
                self.open_outbox().note_caught_up(began_afresh)
