"""Sentry, once the program has called `sentry_sdk.init()`. Until then nothing here loads it.

Both major versions of the SDK work. The second has transactions, where the third has only spans.
"""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from actors.model.records import Event
from actors.model.work import Claim

# Sentry calls the second "baggage", which is also a header of OpenTelemetry's.
_TRACE, _BAGGAGE = "sentry-trace", "sentry-baggage"
REPORTED = "_actors_reported"
"""Marks a log record from a child process whose own SDK has seen it, with its exception."""


class Scopes(NamedTuple):
    """What has been set during one attempt, such as its user and its breadcrumbs."""

    isolation: Any
    current: Any


def active_sdk() -> Any:
    sdk = sys.modules.get("sentry_sdk")
    # Another thread may be in the middle of importing it.
    return sdk if hasattr(sdk, "is_initialized") and sdk and sdk.is_initialized() else None


def with_trace(headers: Callable[[], Mapping[str, str]] | None = None) -> Mapping[str, str]:
    """The headers for a new job: the client's own, and those that carry the trace on."""
    own = headers() if headers else {}
    if "sentry_sdk" not in sys.modules or not (sdk := active_sdk()):
        return own
    trace = {_TRACE: sdk.get_traceparent(), _BAGGAGE: sdk.get_baggage()}
    return {**{name: value for name, value in trace.items() if value}, **own}


@contextmanager
def own_scopes(sdk: Any, claim: Claim) -> Iterator[Scopes]:
    """For one attempt, in the trace of whoever enqueued its job."""
    with sdk.isolation_scope() as scope:
        scope.clear_breadcrumbs()
        scope.add_event_processor(_unless_reported)
        origin = claim.origin
        _name_job(sdk, claim.id, origin.task, origin.queue)
        _continue_trace(sdk, None if origin.others else claim.headers)  # A batch has many.
        yield Scopes(scope, sdk.get_current_scope())


def _unless_reported(event: Any, hint: Any) -> Any:
    return None if hasattr(hint.get("log_record"), REPORTED) else event


def start_span(sdk: Any, claim: Claim) -> AbstractContextManager[Any]:
    """In `own_scopes`."""
    name, span = claim.origin.task, None
    if _has_transactions(sdk):
        headers = _trace_headers(None if claim.origin.others else claim.headers)
        transaction = sdk.continue_trace(headers, op="queue.process", name=name, source="task")
        span = sdk.start_transaction(transaction)
    else:
        attributes = {"sentry.op": "queue.process", "messaging.message.id": str(claim.id)}
        span = sdk.traces.start_span(name=name, attributes=attributes, parent_span=None)
    started: AbstractContextManager[Any] = span
    return started


def export_scopes(scopes: Scopes) -> str:
    """What a handler has set in a child process, for `adopt_scopes` in its worker."""
    event: dict[str, Any] = {}
    for scope in scopes:
        scope.apply_to_event(event, {})
    event.get("contexts", {}).pop("trace", None)
    kept = {name: event.get(name) or {} for name in ("user", "tags", "extra", "contexts")}
    return json.dumps(kept, default=repr, skipkeys=True)


def adopt_scopes(sdk: Any, exported: str) -> None:
    given = json.loads(exported)
    sdk.get_isolation_scope().update_from_kwargs(
        user=given["user"] or None,
        tags=given["tags"],
        extras=given["extra"],
        contexts=given["contexts"],
    )


@contextmanager
def apart_from_jobs(sdk: Any, scopes: Scopes | None = None) -> Iterator[None]:
    """For logging a commit's events, which any handler's task may be the one to do."""
    isolation, current = scopes or (sdk.Scope(), sdk.Scope())
    with ExitStack() as stack:
        stack.enter_context(sdk.scope.use_isolation_scope(isolation := isolation.fork()))
        stack.enter_context(sdk.scope.use_scope(current.fork()))
        # The SDK's second version would make one more event, from the log's record.
        isolation.add_event_processor(lambda event, hint: None if "log_record" in hint else event)
        yield


def report_death(sdk: Any, event: Event, error: BaseException, claim: Claim | None) -> None:
    """In `apart_from_jobs`. `claim` is that of the last attempt, if this process ran it."""
    _name_job(sdk, event.job_id, event.task, event.queue)
    if claim and sdk.get_client().options.get("send_default_pii"):
        sdk.set_extra("arguments", json.loads(claim.arguments or "null"))
    if claim and _trace_headers(claim.headers):  # A job of a batch has a trace of its own.
        _continue_trace(sdk, claim.headers)
    if error.__traceback__ is None:  # As after a crash. Its message has ids, and must not count.
        sdk.get_current_scope().fingerprint = [event.task, type(error).__name__]
    sdk.capture_exception(error)


def _name_job(sdk: Any, job_id: int | None, task: str | None, queue: str | None) -> None:
    sdk.set_tags({"actors.job_id": str(job_id), "actors.task": task, "actors.queue": queue})
    sdk.get_current_scope().set_transaction_name(task, source="task")


def _has_transactions(sdk: Any) -> bool:
    options = sdk.get_client().options
    return hasattr(sdk, "start_transaction") and options.get("trace_lifecycle") != "stream"


def _continue_trace(sdk: Any, headers: str | None) -> None:
    """With no headers this begins a new one, so that a job never joins its worker's."""
    (sdk if _has_transactions(sdk) else sdk.traces).continue_trace(_trace_headers(headers))


def _trace_headers(stored: str | None) -> dict[str, str]:
    headers = json.loads(stored or "{}")
    names = {_TRACE: "sentry-trace", _BAGGAGE: "baggage"}
    return {theirs: headers[ours] for ours, theirs in names.items() if ours in headers}
