"""Pickling between a worker and its child, which are the same program on the same Python.

Beyond what `pickle` does by itself:

- A task travels as the way to import it.
- The attempt, the client, its link and its codec each arrive as the other side's own.
- A closure of this package's travels whole, so that a client's methods need know of no child.
- An exception always arrives, as an instance of its class, even if it has no pickle.
"""

import contextlib
import importlib
import inspect
import io
import marshal
import pickle
import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from actors.client.links.link import Link
from actors.client.methods import Methods
from actors.model import history
from actors.model.errors import ActorsError
from actors.tasks.batch_task import BatchTask
from actors.tasks.codec import Codec
from actors.tasks.steering import Restart
from actors.tasks.task import AnyTask, Task
from actors.worker.handlers.attempt import Attempt


def dumps(value: Any, attempt: Attempt | None = None) -> bytes:
    pickler = _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.attempt = attempt
    pickler.dump(value)
    return file.getvalue()


def loads(data: bytes, attempt: Attempt | None = None) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.attempt = attempt
    return unpickler.load()


class _Pickler(pickle.Pickler):
    attempt: Attempt | None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | tuple):
            return NotImplemented
        if isinstance(value, Task):
            return _reduce_task(value)
        if isinstance(value, BaseException):
            return _reduce_error(value)
        if isinstance(value, FunctionType) and _is_own_closure(value):
            held = [cell.cell_contents for cell in value.__closure__ or ()]
            return _make_closure, (value.__module__, marshal.dumps(value.__code__), held)
        if isinstance(value, Attempt) and value is not self.attempt:
            raise ActorsError(f"the attempt at job {value.claim.id} has ended")
        for name, kind in _COUNTERPARTS.items():
            if issubclass(type(value), kind):
                return _counterpart, (name,)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    attempt: Attempt | None

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == _counterpart.__name__:
            attempt = self.attempt
            return lambda name: _counterpart(name, attempt)
        return super().find_class(module, name)


# What each side has one of

_COUNTERPARTS: dict[str, type] = {
    "attempt": Attempt,
    "client": Methods,
    "link": Link,
    "codec": Codec,
}


def _counterpart(name: str, attempt: Attempt | None = None) -> object:
    assert attempt
    client = attempt.context.client
    return {"attempt": attempt, "client": client, "link": client._link, "codec": client._codec}[
        name
    ]


# Closures

_SENDERS_OF_CLOSURES = ("actors.client.", "actors.worker.processes.")


def _is_own_closure(function: FunctionType) -> bool:
    module = function.__globals__.get("__name__", "")
    return module.startswith(_SENDERS_OF_CLOSURES) and "<locals>" in function.__qualname__


def _make_closure(module: str, code: bytes, held: list[Any]) -> FunctionType:
    namespace = vars(importlib.import_module(module))
    return FunctionType(marshal.loads(code), namespace, closure=tuple(map(CellType, held)))


# Tasks


def _reduce_task(task: AnyTask) -> tuple[Any, ...]:
    module = task.function.__module__
    if module in sys.modules:
        # It is under its function's name, unless it was made by `name = actors.task(function)`.
        for path in (task.function.__qualname__, *vars(sys.modules[module])):
            with contextlib.suppress(AttributeError, ValueError):
                if _find_task(module, path) is task:
                    return _find_task, (module, path)
    if task.batching:
        return BatchTask, (task.function, task.policy, task.batching)
    return Task, (task.function, task.policy)


def _find_task(module: str, path: str) -> Any:
    found: Any = sys.modules.get(module) or importlib.import_module(module)
    for name in path.split("."):
        found = getattr(found, name)
    if type(found) is FunctionType:  # Another decorator may stand above the task's.
        return inspect.unwrap(found, stop=lambda each: isinstance(each, Task))
    return found


# Exceptions


def _reduce_error(error: BaseException) -> Any:
    if isinstance(error, BaseExceptionGroup):  # Its members come this way one by one.
        return BaseExceptionGroup, (error.message, error.exceptions)
    if isinstance(error, Restart):  # Its call has a task, which only this pickler can send.
        return Restart, (error.call,)
    with contextlib.suppress(Exception):
        copy = pickle.loads(pickle.dumps(error))
        if type(copy) is type(error) and str(copy) == str(error):
            return NotImplemented
    # Most often its __init__ does not take its own `args`, or it holds a lock or a socket.
    return _make_error, _parts_of(error, lambda _: True)


def copy_of_error(error: BaseException, keeps: Callable[[object], bool]) -> BaseException:
    """With a message of a bounded length, and only some attributes."""
    return _make_error(*_parts_of(error, keeps))


def _parts_of(
    error: BaseException, keeps: Callable[[object], bool]
) -> tuple[type[BaseException], str, str, dict[str, Any]]:
    described = history.describe(error)
    kind = next(filter(has_pickle, type(error).__mro__))
    attributes = {name: x for name, x in vars(error).items() if keeps(x) and has_pickle(x)}
    return kind, described.type, described.message, attributes


def _make_error(
    kind: type[BaseException], name: str, message: str, attributes: dict[str, Any]
) -> BaseException:
    like: Any = type(name, (kind,), {"__str__": lambda _: message, "__module__": kind.__module__})
    built_in: Any = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    error: BaseException = built_in.__new__(like)
    error.args = (message,)
    vars(error).update(attributes)
    return error


def has_pickle(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True
