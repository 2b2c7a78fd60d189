"""The module's part of a task's default name.

Python calls one file `__main__`, `tasks`, `app.tasks` or `src.app.tasks`, by how it was reached.
Producers and workers reach it in different ways, and must agree. So from one directory, all of
these name it `app.tasks`:

    python app/tasks.py                 python -m app.tasks
    actors worker app/tasks.py          python app/main.py, which has `import tasks`
"""

import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_SCRIPTS = ("__main__", "__mp_main__")
# A directory with one of these is a project. Its own name varies from one checkout to the next.
_PROJECT_FILES = (
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "requirements.txt",
    "manage.py",
    ".git",
)
# Tells child processes, which run the script by its full path, where it was started from.
_STARTED = "_ACTORS_SCRIPT_STARTED"


def module_names(function: Callable[..., Any]) -> tuple[str, str]:
    """The name of the function's module, and the name under which this process reached it."""
    name: str = function.__module__
    # Under a profiler or a debugger, `__main__` in sys.modules is that tool, not the script.
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    if namespace.get("__name__") != name:
        namespace = getattr(sys.modules.get(name), "__dict__", {})
    if name in _SCRIPTS and namespace.get("__spec__"):
        name = namespace["__spec__"].name
    if not namespace.get("__file__"):
        return name, name
    file = Path(namespace["__file__"]).absolute()

    if name in _SCRIPTS:
        file = file.resolve()
        root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
        if not namespace.get("__spec__"):
            name = _script_name(file)
    else:
        parts = name.split(".")
        location = file.parent if file.stem == "__init__" else file.with_suffix("")
        if list(location.parts[-len(parts) :]) != parts:  # It was loaded under a chosen name.
            return name, name
        root = location.parents[len(parts) - 1]

    if parts[1:] and _is_source_folder(root / parts[0]):
        return ".".join(parts[1:]), name
    return ".".join([*_enclosing_packages(root), *parts]) or name, name


def _script_name(file: Path) -> str:
    parts = [file.stem]
    while (file := file.parent).name and _is_package(file):
        parts.insert(0, file.name)
    return ".".join(parts)


def _enclosing_packages(folder: Path) -> list[str]:
    """The packages that a file in this folder is part of, outermost first."""
    start = _start_of_script_in(folder)
    packages: list[str] = []
    while folder.name and not _is_source_folder(folder):
        reached_through = start in folder.parents
        if _is_package(folder) and folder.name.isidentifier():
            # A stray __init__.py does not make a package of the project itself.
            if _is_project(folder) and not reached_through and not _is_package(folder.parent):
                break
        # Any folder can be a namespace package. It is one if the script was reached through it.
        elif not reached_through or _is_project(folder) or _is_import_root(folder):
            break
        packages.insert(0, folder.name)
        folder = folder.parent
    return packages


def _start_of_script_in(folder: Path) -> Path | None:
    """If the running script is in this folder, the directory that it was started from."""
    inherited = os.environ.get(_STARTED, "").split(os.pathsep)
    typed = Path(sys.argv[0] if sys.argv else "")
    if typed.is_absolute():
        if folder not in (typed.resolve().parent, typed.resolve()):
            return None
        if inherited[0] == str(folder):
            return Path(inherited[-1])
        # cron and containers start scripts from anywhere, such as `/`.
        return Path.cwd() if _is_project(Path()) else None
    # Worked out from the path, since the program may have changed its directory since.
    steps = typed.parent.parts if typed.suffix == ".py" else typed.parts
    if not steps or folder.parts[-len(steps) :] != steps:
        return None
    start = folder.parents[len(steps) - 1]
    os.environ[_STARTED] = f"{folder}{os.pathsep}{start}"
    return start


def _is_package(folder: Path) -> bool:
    return os.path.exists(folder / "__init__.py")


def _is_project(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in _PROJECT_FILES)


def _is_source_folder(folder: Path) -> bool:
    return folder.name == "src" and not _is_package(folder)


def _is_import_root(folder: Path) -> bool:
    """Whether the user has put this folder on Python's path."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return any(entry and Path(entry).resolve() == folder for entry in entries)
