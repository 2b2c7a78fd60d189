"""A Django app that keeps jobs in the project's database, and a backend for `django.tasks`."""

from typing import TYPE_CHECKING

from actors.integrations import needs_extra

with needs_extra("django"):
    import django

from actors.integrations.django.config import database_url
from actors.integrations.django.discovery import project_tasks
from actors.integrations.django.jobs import (
    cancel,
    client,
    enqueue,
    enqueue_many,
    find_jobs,
    job_info,
    signal,
)

__all__ = [
    "cancel",
    "client",
    "database_url",
    "enqueue",
    "enqueue_many",
    "find_jobs",
    "job_info",
    "project_tasks",
    "signal",
]

if TYPE_CHECKING:
    from actors.integrations.django.backend import Backend as Backend
else:

    def __getattr__(name):
        if name != "Backend":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if django.VERSION < (6, 0):
            raise ImportError(
                f"Backend is for django.tasks, which came with Django 6; on {django.__version__}, "
                "declare tasks with @actors.task and call actors.integrations.django.enqueue"
            )
        from actors.integrations.django.backend import Backend

        return Backend
