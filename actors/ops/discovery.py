"""Finding the tasks that a module holds, by name or inside something else."""

import contextlib
import functools
import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import (
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import actors
from actors.model.causes import library_paths

AnyTask = actors.Task[..., Any, Any]

_COLLECTIONS = (list, tuple, set, frozenset, deque)


def find_tasks(module: ModuleType) -> dict[str, AnyTask]:
    """Tasks by the way to them, such as `send`, `mail.send` or `HANDLERS['send']`.

    The search goes through the program's own modules, collections, classes, objects and wrappers.
    It runs none of their code, since a lazy proxy may connect to something at the first touch.
    """
    package = module.__name__.partition(".")[0]
    found: dict[str, AnyTask] = {}
    copies: dict[tuple[Any, ...], AnyTask] = {}
    seen: dict[int, Any] = {id(module): module}
    waiting = deque(vars(module).items())
    while waiting:
        way, value = waiting.popleft()
        if issubclass(type(value), actors.Task):
            found[way] = _first_copy(value, copies)
        elif id(value) not in seen:
            seen[id(value)] = value
            waiting.extend(
                (way + step, part)
                for step, part in _contents(value, package)
                if gc.is_tracked(part)  # Numbers and strings are not, and hold nothing.
            )
    return found


def distinct(tasks: Iterable[AnyTask]) -> list[AnyTask]:
    """Each task once, though several modules hold it or its file was imported twice."""
    copies: dict[tuple[Any, ...], AnyTask] = {}
    return list(dict.fromkeys(_first_copy(task, copies) for task in tasks))


def _first_copy(task: AnyTask, copies: dict[tuple[Any, ...], AnyTask]) -> AnyTask:
    """A file that is imported under two names makes each of its tasks twice. One will do."""
    first = copies.setdefault((task.name, task.function.__qualname__, _file_of(task)), task)
    return task if first.function.__module__ == task.function.__module__ else first


def _file_of(task: AnyTask) -> str | None:
    module = sys.modules.get(task.function.__module__)
    return getattr(module, "__file__", None)


def _contents(value: Any, package: str) -> Iterator[tuple[str, Any]]:
    kind = type(value)  # Not isinstance(), which asks a proxy for its class.
    if issubclass(kind, ModuleType):
        if _is_own(value, package):
            yield from _attributes(value)
    elif issubclass(kind, type):
        if _is_own(sys.modules.get(value.__module__), package):
            yield from _attributes(value)
            yield from (("", base) for base in value.__bases__)
    elif issubclass(kind, dict):
        for index, (key, part) in enumerate(list(dict.items(value))):
            yield f"[{key!r}]" if type(key) is str else f"[{index}]", part
    elif kind is MappingProxyType:
        yield from (("", mapping) for mapping in gc.get_referents(value))
    elif issubclass(kind, _COLLECTIONS):
        base: Any = next(each for each in _COLLECTIONS if issubclass(kind, each))
        yield from ((f"[{index}]", part) for index, part in enumerate(base.__iter__(value)))
    elif kind is FunctionType:
        yield from _attributes(value)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield from ((f".{name}", part) for part in gc.get_referents(cell))
    elif kind in (staticmethod, classmethod, MethodType):
        yield "", value.__func__
    elif kind is functools.partial:
        yield from [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    elif kind is actors.Schedule:
        yield ".call", value.call
    elif kind is actors.Call:
        yield ".task", value.task
    elif (
        kind is SimpleNamespace
        or callable(value)
        or _is_own(sys.modules.get(kind.__module__), package)
    ):
        yield from _attributes(value)
        yield ".__class__", kind
        for name, slot in vars(kind).items():
            if type(slot) is MemberDescriptorType and not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    yield f".{name}", slot.__get__(value)


def _namespace(value: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    for name, part in _namespace(value).items():
        if name == "__wrapped__" or not str(name).startswith("__"):
            yield f".{name}", part


def _is_own(module: ModuleType | None, package: str) -> bool:
    """Whether a module is part of the program, and not of a library that it uses."""
    namespace = _namespace(module)
    if str(namespace.get("__name__")).partition(".")[0] == package:
        return True
    places = [namespace["__file__"]] if namespace.get("__file__") else namespace.get("__path__", ())
    return any(not place.startswith(library_paths()) for place in places)
