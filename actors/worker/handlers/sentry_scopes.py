"""The middleware that a worker adds by itself where Sentry is in use."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from actors.client import sentry
from actors.tasks.steering import Snooze
from actors.worker.handlers.context import JobContext


async def in_own_scopes(job: JobContext, call_next: Callable[[], Awaitable[None]]) -> None:
    if not (sdk := sentry.active_sdk()):
        return await call_next()
    attempt = job._attempt
    with sentry.own_scopes(sdk, attempt.claim) as attempt.sentry_scopes, ExitStack() as span:
        span.enter_context(sentry.start_span(sdk, attempt.claim))
        try:
            await call_next()
        except BaseException as error:
            if isinstance(error, Snooze) or not (isinstance(error, Exception) or job.timed_out):
                span.close()  # As a success, since the job has only been put off.
            raise
