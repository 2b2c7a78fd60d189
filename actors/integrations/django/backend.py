"""The backend for `django.tasks`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from django.apps import apps
from django.core import checks
from django.tasks import Task, TaskResult
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, InvalidTaskBackend, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone

import actors
from actors.integrations.django import results
from actors.integrations.django.handlers import as_json, handler_for
from actors.integrations.django.jobs import enqueue, job_info

P = ParamSpec("P")
R = TypeVar("R")


class Backend(BaseTaskBackend):
    """Stores each task as a job in the current transaction, for `manage.py actors worker`."""

    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        if self.options:
            raise InvalidTaskBackend(
                f"TASKS[{alias!r}] takes no OPTIONS, since workers need them too; use the ACTORS "
                'setting, as in ACTORS = {"TASK_OPTIONS": {"*": {"timeout": 60}}}'
            )

    def enqueue(
        self, task: "Task[P, R]", args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "TaskResult[P, R]":
        self.validate_task(task)
        try:
            results.import_task(task.module_path)
        except ImportError as error:
            raise InvalidTask(
                f"a worker could not import this task ({error}); "
                f"put @task directly on `def {task.name}`"
            ) from error
        run_at = task.run_after
        if run_at and timezone.is_naive(run_at):
            run_at = timezone.make_aware(run_at, timezone.get_default_timezone())
        arguments = as_json(args), as_json(kwargs), results.origin_of(task, self.alias)
        call = handler_for(task).bind(*arguments)
        call = call.options(queue=task.queue_name, priority=int(task.priority), run_at=run_at)
        result = results.new_result(task, enqueue(call), *arguments)
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> "TaskResult[..., Any]":
        if not re.fullmatch(r"[0-9]{1,18}", str(result_id)):  # It often comes from a URL.
            raise TaskResultDoesNotExist(result_id)
        try:
            info = job_info(int(result_id))
        except actors.JobNotFound:
            raise TaskResultDoesNotExist(result_id) from None
        if info.arguments.keys() != {"args", "kwargs", "origin"}:  # A job of @actors.task.
            raise TaskResultDoesNotExist(result_id)
        return results.result_of(info)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        if apps.is_installed("actors.integrations.django"):
            return []
        error = checks.Error(
            f"TASKS[{self.alias!r}] has no tables and no worker without its app.",
            hint='Add "actors.integrations.django" to INSTALLED_APPS.',
            id="actors.E002",
        )
        return [error]
