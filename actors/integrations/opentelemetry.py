"""Carries the trace from an enqueue to each attempt of its job."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import actors
from actors.integrations import needs_extra

with needs_extra("opentelemetry"):
    from opentelemetry import context, propagate, trace

__all__ = ["trace_headers", "trace_middleware"]

CallNext = Callable[[], Awaitable[object]]


def trace_headers() -> dict[str, str]:
    """The current trace and baggage. Pass this function as `open_client(headers=...)`."""
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return headers


def trace_middleware(
    tracer_provider: trace.TracerProvider | None = None,
) -> Callable[[actors.JobContext, CallNext], Awaitable[None]]:
    """A middleware that runs each attempt in a span, under the span that enqueued the job."""
    tracer = trace.get_tracer("actors", tracer_provider=tracer_provider)

    async def traced(job: actors.JobContext, call_next: CallNext) -> None:
        attributes: dict[str, str | int] = {
            "messaging.system": "actors",
            "messaging.operation.name": job.phase,
            "messaging.operation.type": "process",
            "messaging.destination.name": job.queue,
            "actors.task": job.task,
            "actors.phase": job.phase,
            "actors.attempt": job.attempt,
        }
        # From an empty context: a job without a trace must not join the one its worker began in.
        sources: Sequence[Any] = job.batch or [job]
        parents = [propagate.extract(each.headers, context.Context()) for each in sources]
        spans = [trace.get_current_span(each).get_span_context() for each in parents]
        links = [
            trace.Link(each, {"messaging.message.id": str(source.id)})
            for each, source in zip(spans, sources, strict=True)
            if each.is_valid
        ]
        if job.batch:  # It has no one parent.
            attributes["messaging.batch.message_count"] = len(job.batch)
        else:
            attributes["messaging.message.id"] = str(job.id)
        token = context.attach(context.Context() if job.batch else parents[0])
        try:
            with tracer.start_as_current_span(
                f"{job.phase} {job.task}",
                kind=trace.SpanKind.CONSUMER,
                attributes=attributes,
                links=links,
                record_exception=False,
                set_status_on_exception=False,
            ) as span:
                try:
                    await call_next()
                except BaseException as error:
                    is_late = job.timed_out and not isinstance(error, Exception)
                    _record(span, TimeoutError("the attempt timed out") if is_late else error)
                    raise
        finally:
            context.detach(token)

    return traced


def _record(span: trace.Span, error: BaseException) -> None:
    if isinstance(error, actors.Snooze):
        span.set_attribute("actors.snoozed", True)
    elif isinstance(error, Exception | SystemExit):
        span.record_exception(error)
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(trace.StatusCode.ERROR, type(error).__qualname__)
    elif _is_suspension(error):
        span.set_attribute("actors.suspended", True)
    else:
        span.set_attribute("actors.interrupted", True)


def _is_suspension(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):  # The workflow waited in a nursery.
        return error.subgroup((actors.Suspended, actors.Restart)) is not None
    return isinstance(error, actors.Suspended | actors.Restart)
