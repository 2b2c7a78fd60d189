"""A job as `django.tasks` sees it: a `TaskResult`."""

import builtins
import re
from datetime import datetime
from typing import Any, ParamSpec, TypedDict, TypeVar

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone
from django.utils.module_loading import import_string

import actors

P = ParamSpec("P")
R = TypeVar("R")

# Django counts attempts by a list of workers, but a job does not record which ones it had.
WORKER_ID = "actors"

_STATUSES = {
    actors.State.RUNNING: TaskResultStatus.RUNNING,
    actors.State.WAITING: TaskResultStatus.RUNNING,
    actors.State.COMPLETED: TaskResultStatus.SUCCESSFUL,
    actors.State.DEAD: TaskResultStatus.FAILED,
    actors.State.CANCELLED: TaskResultStatus.FAILED,
}
_CLASS_NOTE = "Exception class: "


class Origin(TypedDict):
    """Which task was enqueued, and how. It is stored beside the job's arguments."""

    path: str
    backend: str
    queue_name: str
    priority: int
    run_after: str | None
    enqueued_at: str


def origin_of(task: "Task[..., Any]", backend: str) -> Origin:
    return {
        "path": task.module_path,
        "backend": backend,
        "queue_name": task.queue_name,
        "priority": int(task.priority),
        "run_after": task.run_after.isoformat() if task.run_after else None,
        "enqueued_at": timezone.now().isoformat(),
    }


def import_task(path: str) -> "Task[..., Any]":
    if not isinstance(task := import_string(path), Task):
        raise ImportError(f"{path} is not a task of django.tasks")
    return task


def task_of(origin: Origin) -> "Task[..., Any]":
    return import_task(origin["path"]).using(
        backend=origin["backend"],
        queue_name=origin["queue_name"],
        priority=origin["priority"],
        run_after=datetime.fromisoformat(origin["run_after"]) if origin["run_after"] else None,
    )


def new_result(
    task: "Task[P, R]", job_id: int, args: list[Any], kwargs: dict[str, Any], origin: Origin
) -> "TaskResult[P, R]":
    return TaskResult(
        task=task,
        id=str(job_id),
        status=TaskResultStatus.READY,
        enqueued_at=datetime.fromisoformat(origin["enqueued_at"]),
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=args,
        kwargs=kwargs,
        backend=origin["backend"],
        errors=[],
        worker_ids=[],
    )


def result_of(info: actors.JobInfo) -> "TaskResult[..., Any]":
    result = new_result(task_of(info.arguments["origin"]), info.id, **info.arguments)
    update(
        result,
        status=_STATUSES.get(info.state, TaskResultStatus.READY),
        started_at=_as_configured(info.started_at),
        last_attempted_at=_as_configured(info.started_at),
        finished_at=_as_configured(info.finished_at),
        errors=[task_error(each) for each in info.errors],
        worker_ids=[WORKER_ID] * info.attempts,
        _return_value=info.result,
    )
    return result


def update(result: "TaskResult[..., Any]", **fields: Any) -> None:
    """A result is frozen against its users. This is how Django's own backends change one."""
    for name, value in fields.items():
        object.__setattr__(result, name, value)


def note_class(error: BaseException) -> str:
    """Put the class's full path in the traceback, since a job's history has only its name."""
    path = f"{type(error).__module__}.{type(error).__qualname__}"
    if _CLASS_NOTE + path not in getattr(error, "__notes__", ()):
        error.add_note(_CLASS_NOTE + path)
    return path


def without_notes(traceback: str) -> str:
    """Django's end with the error itself."""
    return re.sub(rf"(?m)^[ |]*{_CLASS_NOTE}\S+\n", "", traceback)


def task_error(error: actors.ErrorInfo) -> TaskError:
    noted = re.findall(rf"{_CLASS_NOTE}(\S+)", error.traceback)
    path = next((each for each in reversed(noted) if each.endswith(f".{error.type}")), None)
    if path is None:  # Not the task's own error, but a timeout, a crash or a cancel.
        is_builtin = isinstance(getattr(builtins, error.type, None), type)
        path = f"builtins.{error.type}" if is_builtin else "actors.ActorsError"
    return TaskError(
        exception_class_path=path, traceback=without_notes(error.traceback) or str(error)
    )


def _as_configured(instant: datetime | None) -> datetime | None:
    if instant is None or settings.USE_TZ:
        return instant
    return timezone.make_naive(instant, timezone.get_default_timezone())
