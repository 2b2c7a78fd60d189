"""Finding users' tasks from MODULE[:NAME]."""

import difflib
import importlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import actors
from actors.cli.exits import Failure, sole

AnyTask = actors.Task[..., Any, Any]


def import_target(target: str) -> tuple[ModuleType, str]:
    """The module, and the name after the colon, which may be empty."""
    path, _, name = target.partition(":")
    # A shell completes file names, so app/tasks.py is taken for app.tasks.
    dotted = os.path.normpath(path).removesuffix(".py").replace(os.sep, ".")
    if not all(dotted.split(".")):
        raise Failure(f"{path!r} is not a module name; write app.tasks for ./app/tasks.py")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(dotted), name
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{dotted}.".startswith(f"{error.name}."):
            raise Failure(f"no module {dotted!r} in {os.getcwd()} or on Python's path") from None
        raise Failure(f"cannot import {dotted}: {located(error)}") from None


def located(raised: BaseException) -> str:
    """An error in users' code on one line, with the last place in that code that it passed."""
    error = sole(raised)
    libraries = (
        "<",
        os.path.dirname(actors.__file__) + os.sep,
        *map(sysconfig.get_path, ("stdlib", "purelib")),
    )
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def tasks_in(module: ModuleType) -> dict[str, AnyTask]:
    """The tasks that the module defines or imports, by the names it gives them."""
    tasks = {name: each for name, each in vars(module).items() if isinstance(each, actors.Task)}
    if not tasks:
        raise Failure(f"{module.__name__} has no tasks; decorate a function with @actors.task")
    return tasks


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    near = [each for each in names if each.endswith(f".{name}")]
    if near := near or difflib.get_close_matches(name, names):
        return f"; did you mean {near[0]!r}?"
    return f"; known: {', '.join(names)}" if 0 < len(names) <= 12 else ""
