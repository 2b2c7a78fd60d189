"""Finding a project's tasks, which live in the `tasks` module or package of each app."""

import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from types import ModuleType

import django
from django.apps import apps
from django.utils.module_loading import module_has_submodule

from actors.ops.discovery import AnyTask, distinct, find_tasks


def project_tasks(modules: Sequence[ModuleType] = ()) -> list[AnyTask]:
    """What a worker needs to serve the tasks of every installed app, or of these modules.

    Tasks of both kinds are found: those of `@actors.task` and those of `django.tasks`.
    """
    modules = modules or list(_tasks_modules())
    found = [task for module in modules for task in find_tasks(module).values()]
    if django.VERSION >= (6, 0):
        from actors.integrations.django.handlers import handlers_for

        found += handlers_for(modules)
    return distinct(found)


def is_searched(module_name: str) -> bool:
    """Whether a worker that is given no modules imports this one."""
    parts = module_name.split(".")
    return any(
        part == "tasks" and apps.is_installed(".".join(parts[:place])) and _is_plain(parts[place:])
        for place, part in enumerate(parts)
    )


def _is_plain(parts: Sequence[str]) -> bool:
    """Tests may need what a server lacks, and a script would run."""
    return not any(
        part in ("tests", "conftest", "__main__") or part.startswith("test_") for part in parts
    )


def _tasks_modules() -> Iterator[ModuleType]:
    for app in apps.get_app_configs():
        if app.module and module_has_submodule(app.module, "tasks"):
            yield from _with_submodules(f"{app.name}.tasks")


def _with_submodules(name: str) -> Iterator[ModuleType]:
    module = importlib.import_module(name)
    yield module
    for each in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if _is_plain([each.name]):
            yield from _with_submodules(f"{name}.{each.name}")
