"""The main loop of a child: import the tasks, and then run one handler after another."""

import contextlib
import contextvars
import functools
import io
import logging
import os
import pickle
import signal
import socket
import sys
import traceback
from typing import Any

from actors.client import sentry
from actors.client.waiting import current_job_var, on_stored_elsewhere
from actors.model import history
from actors.model.causes import raising_line
from actors.model.errors import PayloadError
from actors.model.stacks import as_traceback, stack_of
from actors.model.validation import storable
from actors.model.work import Claim, Origin
from actors.store.drivers.forking import plain_children
from actors.tasks.task import AnyTask
from actors.worker.attempts import failures
from actors.worker.handlers import django_connections, thread_control
from actors.worker.handlers.attempt import Attempt
from actors.worker.handlers.context import JobContext
from actors.worker.processes import oversize, pickling
from actors.worker.processes.parent import Parent
from actors.worker.processes.stand_ins import ContextInChild
from actors.worker.processes.wire import Kind, RaisedInChild


def main(jobs_fd: int, answers_fd: int) -> None:
    # A service manager signals every process of a service. When a job stops is up to the worker.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _leave_it_to_the_worker)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A kill would lose what was held back.
    thread_control.pass_for_uncancelled_thread()
    parent = Parent(socket.socket(fileno=jobs_fd), socket.socket(fileno=answers_fd))
    with plain_children(), contextlib.suppress(EOFError):
        context = ContextInChild(parent)
        tasks = _set_up(parent, context)
        while True:
            contextvars.copy_context().run(_run_job, parent, parent.receive(), tasks, context)
    django_connections.close_all()


def _leave_it_to_the_worker(*_: object) -> None:
    """Not `SIG_IGN`, which the programs that a handler runs would inherit."""


def _set_up(parent: Parent, context: ContextInChild) -> dict[str, AnyTask]:
    message = parent.receive()
    try:
        environment, references, is_under_run_job = pickling.loads(message)
        tasks: dict[str, AnyTask] = environment.apply(
            lambda: {name: pickling.loads(each) for name, each in references.items()},
            _LogInWorker(parent),
        )
    except BaseException as error:
        cause = history.describe(error)
        parent.send(Kind.DONE, f"{cause}\n{cause.traceback}".encode())
        raise EOFError from None
    if is_under_run_job:
        on_stored_elsewhere.set(context.tell_run_job)
    parent.send(Kind.DONE)
    return tasks


def _run_job(
    parent: Parent, job: bytes, tasks: dict[str, AnyTask], context: ContextInChild
) -> None:
    name, origin, jobs, arguments, earlier = pickle.loads(job)
    claim, *batch = [Claim(Origin(*origin), *rest) for rest in jobs]
    attempt = parent.attempt = Attempt(claim, tasks[name], None, context)
    attempt.started_at, attempt.batch = context.now(), batch
    if earlier:
        attempt.open_workflow().so_far = earlier
    current_job_var.set(JobContext(attempt))
    with contextlib.ExitStack() as stack:
        # Until it is initialized here too, it sends nothing, but still keeps what handlers set.
        sdk, failure = sys.modules.get("sentry_sdk"), None
        scopes = stack.enter_context(sentry.own_scopes(sdk, claim)) if sdk else None
        try:
            ending = _call_handler(attempt, arguments)
        except BaseException as error:
            if attempt.workflow:
                attempt.workflow.end_run(error)
            failure = _describe(error, scopes)
            ending = pickling.dumps((oversize.sendable_error(error), ()), attempt)
            failures.release_frames(error)
    attempt.has_returned = True
    conclusion = attempt.workflow.end_run(None) if attempt.workflow else None
    parent.end_job(pickle.dumps((failure, ending, conclusion)))


def _call_handler(attempt: Attempt, arguments: bytes) -> bytes:
    function = attempt.task.function_of(attempt.claim.phase)
    assert function
    args, kwargs = pickling.loads(arguments, attempt)
    value = django_connections.recycle_round(
        functools.partial(attempt.call_with, function, args, kwargs)
    )
    try:
        value = oversize.checked_result(value, attempt)
        oversize.check_spawned(attempt)
    except PayloadError as error:
        raise failures.UnfitPayload(str(error)) from None
    try:
        return pickling.dumps((value, attempt.spawned), attempt)
    except Exception as error:
        raise failures.UnfitPayload(
            f"the result, or a spawned call, cannot be sent from its process: {error}"
        ) from None


def _describe(error: BaseException, scopes: sentry.Scopes | None) -> RaisedInChild:
    chain = exported = None
    if error.__cause__ or error.__context__ or isinstance(error, BaseExceptionGroup):
        text = traceback.format_exception(type(error), error, as_traceback(stack_of(error)))
        line = raising_line(error, failures.leaves(error)[0])
        chain = storable("".join(text), oversize.MOST_TEXT), line
    with contextlib.suppress(Exception):  # A handler may have set anything.
        exported = scopes and sentry.export_scopes(scopes)
    return RaisedInChild(stack_of(error), chain, exported)


class _LogInWorker(logging.Handler):
    """Hands each record to the worker's handlers, so that there is one log."""

    def __init__(self, parent: Parent) -> None:
        super().__init__()
        self._parent = parent
        self._pid = os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() != self._pid:  # A handler's own fork must not write to the socket.
                print(self.format(record), file=sys.stderr)
                return
            self.format(record)  # This fills in `message` and `exc_text`.
            fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
            if sentry.active_sdk():
                fields[sentry.REPORTED] = True
            self._parent.send(Kind.LOG, pickling.dumps({k: _plain(v) for k, v in fields.items()}))
        except Exception:
            self.handleError(record)


def _plain(value: Any) -> Any:
    if oversize.is_larger(value, oversize.MOST_TEXT):
        return storable(str(value), oversize.MOST_TEXT)
    is_plain = type(value) in (str, int, float, type(None)) or pickling.has_pickle(value)
    return value if is_plain else repr(value)
