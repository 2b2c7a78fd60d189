"""Running the tasks of `django.tasks` as jobs.

Every such job has one of two handlers, `_run` or `_run_async`, which imports the task by its path.
A job is named after that path where workers are sure to know it, which gives it limits and counts
of its own. A task in any other module shares a name that every worker serves.
"""

import functools
import inspect
import json
import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from asgiref.sync import sync_to_async
from django.core.signals import setting_changed
from django.dispatch import receiver
from django.tasks import Task, TaskContext, TaskResultStatus
from django.tasks.base import TaskError
from django.tasks.signals import task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json

import actors
from actors.client.on_connection import info_on
from actors.integrations.django import results
from actors.integrations.django.config import read_config
from actors.integrations.django.results import Origin
from actors.integrations.django.task_modules import is_searched
from actors.ops.discovery import AnyTask

_SHARED_NAMES = {False: "django.tasks", True: "django.tasks.async"}
# Code that is written for django.tasks does not expect to be run again after an error.
_DEFAULT_OPTIONS = {"retry": actors.Retry(attempts=1)}

_handlers: dict[str, AnyTask] = {}


@receiver(setting_changed)
def _forget_handlers(**_: Any) -> None:
    _handlers.clear()


def handler_for(task: "Task[..., Any]") -> AnyTask:
    has_own_name = task.module_path in read_config().task_options or is_searched(
        task.func.__module__
    )
    is_async = inspect.iscoroutinefunction(task.func)
    return _handler(task.module_path if has_own_name else _SHARED_NAMES[is_async], is_async)


def handlers_for(modules: Sequence[ModuleType]) -> list[AnyTask]:
    values = [value for module in modules for value in vars(module).values()]
    # Not isinstance(), which would wake lazy objects.
    tasks = [value for value in values if issubclass(type(value), Task)]
    for path in read_config().task_options.keys() - {"*"}:
        try:
            tasks.append(results.import_task(path))
        except ImportError as error:
            raise actors.ConfigError(f'ACTORS["TASK_OPTIONS"] names {path!r}: {error}') from error
    shared = [_handler(name, is_async) for is_async, name in _SHARED_NAMES.items()]
    return [*map(handler_for, tasks), *shared]


def as_json(value: Any) -> Any:
    """The value as it will come out of the store. Raises TypeError, as Django's backends do."""
    return json.loads(json.dumps(normalize_json(value)))


def _handler(name: str, is_async: bool) -> AnyTask:
    if name not in _handlers:
        given = read_config().task_options
        options: dict[str, Any] = {**_DEFAULT_OPTIONS, **given.get("*", {}), **given.get(name, {})}
        if is_async:
            options["runs_in"] = "asyncio"
        _handlers[name] = actors.task(_run_async if is_async else _run, name=name, **options)
        _handlers[name].bind_foreign = functools.partial(_bind_foreign, name)
    return _handlers[name]


def _bind_foreign(name: str, arguments: Any) -> actors.Call[Any]:
    """A job's origin names code to import, so it comes from the worker and never from a row."""
    if name in _SHARED_NAMES.values():
        raise actors.ConfigError(
            'give the task\'s own path; one outside a tasks.py must be in ACTORS["TASK_OPTIONS"]'
        )
    task = results.import_task(name)
    try:
        context = [None] if task.takes_context else []
        inspect.signature(task.func).bind(*context, **arguments)
    except TypeError as error:
        raise actors.PayloadError(f"task {name!r}: {error}") from None
    call = _handlers[name].bind([], arguments, results.origin_of(task, task.backend))
    return call.options(queue=task.queue_name, priority=int(task.priority))


def _run(args: list[Any], kwargs: dict[str, Any], origin: Origin) -> Any:
    attempt = _Attempt(args, kwargs, origin)
    try:
        value = as_json(attempt.call())
    except BaseException as error:
        if failure := attempt.failure_behind(error):
            attempt.fail(failure)
        raise
    attempt.succeed(value)
    return value


async def _run_async(args: list[Any], kwargs: dict[str, Any], origin: Origin) -> Any:
    attempt = await sync_to_async(_Attempt)(args, kwargs, origin)
    try:
        value = as_json(await attempt.call())
    except BaseException as error:
        if failure := attempt.failure_behind(error):
            await sync_to_async(attempt.fail)(failure)
        raise
    await sync_to_async(attempt.succeed)(value)
    return value


class _Attempt:
    """Keeps a `TaskResult` up to date while its task runs, and sends Django's signals."""

    def __init__(self, args: list[Any], kwargs: dict[str, Any], origin: Origin) -> None:
        self._job = job = actors.current_job()
        task = results.task_of(origin)
        self._retry = handler_for(task).policy.retry
        self._sender = type(task.get_backend())
        self._result = results.new_result(task, job.id, args, kwargs, origin)
        earlier = _stored_errors(job.id) if job.attempt > 1 else []
        results.update(
            self._result,
            status=TaskResultStatus.RUNNING,
            started_at=(now := timezone.now()),
            last_attempted_at=now,
            errors=[results.task_error(each) for each in earlier],
            worker_ids=[results.WORKER_ID] * job.attempt,
        )
        task_started.send(self._sender, task_result=self._result)

    def call(self) -> Any:
        result = self._result
        context = [TaskContext(task_result=result)] if result.task.takes_context else []
        return result.task.func(*context, *result.args, **result.kwargs)

    def succeed(self, value: Any) -> None:
        self._finish(TaskResultStatus.SUCCESSFUL, _return_value=value)

    def failure_behind(self, error: BaseException) -> BaseException | None:
        """None if the worker is only stopping or suspending the task."""
        if self._job.timed_out:
            return TimeoutError("the attempt timed out")
        is_ours = type(error).__module__.partition(".")[0] in ("actors", "asyncio", "trio")
        return error if isinstance(error, Exception) or not is_ours else None

    def fail(self, error: BaseException) -> None:
        path = results.note_class(error)
        if not self._runs_again_after(error):
            text = results.without_notes("".join(traceback.format_exception(error)))
            errors = [*self._result.errors, TaskError(exception_class_path=path, traceback=text)]
            self._finish(TaskResultStatus.FAILED, errors=errors)

    def _runs_again_after(self, error: BaseException) -> bool:
        if isinstance(error, actors.Snooze | actors.GiveUp):
            return isinstance(error, actors.Snooze)
        is_covered = isinstance(error, actors.RetryAfter) or self._retry.covers(error)
        return is_covered and self._job.attempt < self._retry.attempts

    def _finish(self, status: TaskResultStatus, **fields: Any) -> None:
        results.update(self._result, status=status, finished_at=timezone.now(), **fields)
        # The outcome is the task's alone: Django logs the error of a receiver.
        task_finished.send_robust(self._sender, task_result=self._result)


def _stored_errors(job_id: int) -> Sequence[actors.ErrorInfo]:
    config = read_config()
    return info_on(config.connection, config.schema, job_id).errors
