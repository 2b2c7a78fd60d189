"""The modules that hold a project's tasks: the `tasks` module or package of each app."""

import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from types import ModuleType

from django.apps import apps
from django.utils.module_loading import module_has_submodule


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


def tasks_modules() -> Iterator[ModuleType]:
    for app in apps.get_app_configs():
        if app.module and module_has_submodule(app.module, "tasks"):
            yield from _with_submodules(f"{app.name}.tasks")


def _with_submodules(name: str) -> Iterator[ModuleType]:
    module = importlib.import_module(name)
    yield module
    for each in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if _is_plain([each.name]):
            yield from _with_submodules(f"{name}.{each.name}")
