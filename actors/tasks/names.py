"""Refusing a default name that would not identify its function.

A job stores only its task's name, and runs whatever has that name in the worker. If two functions
can come by one name, even in processes that never meet, one runs in the other's place.
"""

import contextlib
import inspect
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any

from actors.model.errors import ConfigError

_Function = Callable[..., Any]

# For each default name, the code that last gave it out and the function that got it.
_given: dict[str, tuple[CodeType, _Function]] = {}


def check_default_name(name: str, function: _Function, caller: FrameType) -> None:
    """Raise if `name` could stand for another function too. `caller` applied the decorator."""
    inner = inspect.unwrap(function)
    if hidden := _hidden_function(inner, caller):
        raise ConfigError(
            f"{inner.__qualname__} hides {hidden.__name__}, and all that it wraps would share this "
            f"name; put @functools.wraps on the wrapper, or write @task(name=...)"
        )
    origin = _origin(inner, caller)
    at_top_level = origin.f_code.co_name == "<module>"
    if at_top_level and _is_configured_elsewhere(inner, origin):
        raise ConfigError(
            f"{inner.__qualname__} depends on what {origin.f_globals['__name__']} gave it, and "
            "others made the same way would share this name; give each its own with "
            "@task(name=...)"
        )
    # A function that declares tasks may well run again, as a test does, so its tasks may recur.
    if at_top_level or inner.__name__ == "<lambda>":
        code, earlier = _given.get(name, (None, function))
        # Reloading a module compiles it again, so that is other code.
        if code is origin.f_code and _are_rivals(earlier, function, at_top_level):
            raise ConfigError(
                f"another function, {earlier.__qualname__}, has this name already; "
                "give each its own with @task(name=...)"
            )
        _given[name] = origin.f_code, function


def _captured(function: _Function) -> list[Any]:
    """The values that a nested function took from where it was defined."""
    if not inspect.isfunction(function) or "<locals>" not in function.__code__.co_qualname:
        return []
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet, as its own name is not.
            values.append(cell.cell_contents)
    return values


def _defines(frame: FrameType, function: _Function) -> bool:
    code = getattr(function, "__code__", None)
    return any(constant is code for constant in frame.f_code.co_consts)


def _hidden_function(wrapper: _Function, caller: FrameType) -> _Function | None:
    """The function that this one wraps without `functools.wraps`, if it is such a wrapper."""
    for held in filter(inspect.isfunction, _captured(wrapper)):
        code = wrapper.__code__
        scope = code.co_qualname.rpartition(".")[0]
        if held.__code__.co_qualname.startswith(scope):  # A helper that was defined beside it.
            continue
        if wrapper.__name__ != code.co_name:  # Renamed by hand, which may have left the module.
            if wrapper.__name__ == held.__name__ and wrapper.__module__ != held.__module__:
                return held
        elif not _defines(caller, wrapper) or code.co_flags & inspect.CO_VARARGS:
            return held
    return None


def _origin(function: _Function, caller: FrameType) -> FrameType:
    """The frame that asked for this task: the caller, or what called the factory that it is."""
    frame = caller
    if frame.f_back and frame.f_code.co_name != "<module>" and _defines(frame, function):
        frame = frame.f_back
    # Class bodies and comprehensions have frames of their own.
    while frame.f_back and frame.f_code.co_name != "<module>":
        code = frame.f_code
        if code.co_flags & inspect.CO_OPTIMIZED and not code.co_name.startswith("<"):
            break
        frame = frame.f_back
    return frame if frame.f_code.co_name == "<module>" else caller


def _is_configured_elsewhere(function: _Function, origin: FrameType) -> bool:
    """Whether another module than the one in its name has made this closure or bound method."""
    # A script that calls an imported `main(options)` is starting a program, not making a variant.
    if origin.f_globals.get("__name__") in (function.__module__, "__main__", "__mp_main__"):
        return False
    if function.__name__ != getattr(
        getattr(function, "__code__", None), "co_name", function.__name__
    ):
        return False  # Its factory has named it.
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):  # A class method, which differs only where it is inherited.
        return function.__name__ not in vars(owner)
    return bool(_captured(function)) or not isinstance(owner, ModuleType | None)


def _are_rivals(earlier: _Function, later: _Function, at_top_level: bool) -> bool:
    first, second = (getattr(inspect.unwrap(each), "__code__", None) for each in (earlier, later))
    if not at_top_level:
        return first is not second
    # A second `def` of one name in a module replaces the first, as it does without the decorator.
    redefined = first is not second and earlier.__qualname__ == later.__qualname__
    return earlier != later and not (redefined and later.__qualname__.isidentifier())
