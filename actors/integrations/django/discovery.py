"""Finding a project's tasks."""

from collections.abc import Sequence
from types import ModuleType

import django

from actors.integrations.django.task_modules import tasks_modules
from actors.ops.discovery import AnyTask, distinct, find_tasks


def project_tasks(modules: Sequence[ModuleType] = ()) -> list[AnyTask]:
    """What a worker needs to serve the tasks of every installed app, or of these modules.

    Tasks of both kinds are found: those of `@actors.task` and those of `django.tasks`.
    """
    modules = modules or list(tasks_modules())
    found = [task for module in modules for task in find_tasks(module).values()]
    if django.VERSION >= (6, 0):
        from actors.integrations.django.handlers import handlers_for

        found += handlers_for(modules)
    return distinct(found)
