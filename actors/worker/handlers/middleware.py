"""Running middleware round a handler."""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

import trio

from actors.model.errors import ActorsError
from actors.worker.attempts.state import Boundary
from actors.worker.handlers.attempt import Attempt
from actors.worker.handlers.context import JobContext, Middleware

if TYPE_CHECKING:
    from actors.worker.workflows.names import Names

logger = logging.getLogger("actors")

# What is left to the middleware of an attempt that is to stop, once its handler has had its say.
_GRACE = 2.0


async def call_through(
    middleware: Sequence[Middleware],
    job: JobContext,
    attempt: Attempt,
    call_handler: Callable[[Attempt], Awaitable[Any]],
) -> Any:
    """What the handler returned, from the last call of it that a middleware let succeed."""
    returned: list[Any] = []
    raised: list[Exception] = []

    async def innermost() -> None:
        if returned or raised:  # A middleware calls again.
            scope.shield, scope.deadline = False, math.inf
        try:
            returned.append(await _as_own_run(call_handler, attempt))
        except Exception as error:
            raised.append(error)
            if trio.current_effective_deadline() == -math.inf:
                _let_finish(attempt, scope)
            raise
        _let_finish(attempt, scope)

    try:
        try:
            with trio.CancelScope() as scope:
                attempt.middleware_scope = scope
                await middleware[0](job, _call_next(middleware[1:], job, attempt, innermost))
        except RuntimeError as error:
            if not (returned and left_scope_open(error)):
                raise
        if scope.cancelled_caught:
            await trio.lowlevel.checkpoint()  # Raises the cancel that was held back.
        if returned:
            return returned[-1]
        raise raised[-1] if raised else ActorsError("no middleware let call_next() succeed")
    finally:
        raised.clear()  # An error's traceback leads back to this list.


async def _as_own_run(call_handler: Callable[[Attempt], Awaitable[Any]], attempt: Attempt) -> Any:
    """The middleware's tasks, scopes and steps are no part of the handler's run."""
    error, nurseries = None, len(trio.lowlevel.current_task().child_nurseries)
    with trio.CancelScope() as scope:
        attempt.boundary = Boundary(scope, nurseries)
        try:
            return await call_handler(attempt)
        except BaseException as raised:
            error = raised
            raise
        finally:
            attempt.boundary = None
            if attempt.workflow:
                attempt.workflow.end_run(error)
            del error


def _call_next(
    rest: Sequence[Middleware],
    job: JobContext,
    attempt: Attempt,
    innermost: Callable[[], Awaitable[None]],
) -> Callable[[], Awaitable[None]]:
    """What one middleware is given. A repeat call starts from where the first one did."""
    before: tuple[int, Names | None] | None = None

    async def call_next() -> None:
        nonlocal before
        names = attempt.workflow.end_run(None).names if attempt.workflow else None
        if before is None:
            before = len(attempt.spawned), names
        else:
            spawned, names = before
            attempt.spawned = list(attempt.spawned[:spawned])
            if attempt.outbox:
                attempt.outbox.note_begun_again()
            if attempt.workflow:
                attempt.workflow.go_back_to(names)
        if rest:
            await rest[0](job, _call_next(rest[1:], job, attempt, innermost))
        else:
            await innermost()

    return call_next


def _let_finish(attempt: Attempt, scope: trio.CancelScope) -> None:
    """The handler has had its say, which a cancel of the middleware would throw away."""
    scope.shield = True
    if attempt.stopped:
        hurry(attempt)
    elif attempt.deadline < math.inf:
        scope.deadline = max(attempt.deadline, trio.current_time()) + _GRACE


def hurry(attempt: Attempt) -> None:
    """Bound the time left to the middleware of a stopped attempt whose handler has returned."""
    if (scope := attempt.middleware_scope) and scope.shield:
        scope.deadline = min(scope.deadline, trio.current_time() + _GRACE)


def left_scope_open(error: RuntimeError) -> bool:
    """Whether this is trio's complaint about that. If so, it is logged."""
    if found := "ancel scope" in str(error):
        logger.error("a handler left a cancel scope open, as a generator can: %s", error)
    return found
