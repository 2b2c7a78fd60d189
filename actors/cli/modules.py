"""Finding users' tasks from MODULE[:NAME]."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

from actors.cli.exits import Failure
from actors.ops.discovery import AnyTask as AnyTask
from actors.ops.discovery import find_tasks
from actors.ops.tracebacks import located

# Libraries that we load at their first use need these, and a project's own file could hide one.
_LOADED_FIRST = "calendar", "decimal", "difflib", "email", "fractions"


def import_target(target: str) -> tuple[ModuleType, str]:
    """The module, and the name after the colon, which may be empty."""
    path, _, name = target.partition(":")
    for module in _LOADED_FIRST:
        importlib.import_module(module)
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    root, dotted = locate(path)
    if not all(dotted.split(".")):
        raise Failure(f"{path!r} is not a module name; write app.tasks for ./app/tasks.py")
    if root not in sys.path:
        sys.path.insert(0, root)
    if dotted.startswith("src."):  # Its modules import each other without that prefix.
        sys.path.append(os.path.join(root, "src"))
    try:
        return importlib.import_module(dotted), name
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{dotted}.".startswith(f"{error.name}."):
            raise Failure(f"no module {dotted!r} in {os.getcwd()} or on Python's path") from None
        raise Failure(f"cannot import {dotted}: {located(error)}") from None


def locate(path: str) -> tuple[str, str]:
    """The directory to import from, and the module's name there."""
    root = Path.cwd()
    # A shell completes file names, so app/tasks.py is taken for app.tasks.
    file = Path(os.path.abspath(path))
    if os.path.isfile(file) and (os.path.isabs(path) or root not in file.parents):
        on_path = {Path(entry).absolute() for entry in sys.path if entry != os.sep}
        root = file.parent
        while root.name and (root / "__init__.py").exists():
            root = root.parent
        root = next((each for each in (root, *root.parents) if each in on_path), root)
        path = str(file.relative_to(root))
    dotted = os.path.normpath(path).removesuffix(".py").replace(os.sep, ".")
    return str(root), dotted.removesuffix(".__init__")


def tasks_in(module: ModuleType) -> dict[str, AnyTask]:
    """The tasks that the module holds, each under the expression that reaches it from there."""
    tasks = find_tasks(module)
    if not tasks:
        raise Failure(f"{module.__name__} has no tasks; decorate a function with @actors.task")
    return tasks
