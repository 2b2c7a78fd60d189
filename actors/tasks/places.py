"""Where a task's functions run: in trio, on an asyncio loop, in a thread or in a child process."""

import inspect
from collections.abc import Callable
from typing import Any, Literal

from actors.model import validation
from actors.model.policy import TaskPolicy

Place = Literal["trio", "asyncio", "thread", "process"]


def place_of(function: Callable[..., Any] | None, policy: TaskPolicy) -> Place:
    """A `finalize` or `abort` runs where its task does, unless only one of the two is async."""
    if function is None or inspect.iscoroutinefunction(function):
        return "asyncio" if policy.runs_in == "asyncio" else "trio"
    return "process" if policy.runs_in == "process" else "thread"


def check(function: Callable[..., Any], policy: TaskPolicy) -> None:
    if policy.runs_in in (None, place_of(function, policy)):
        return
    name = function.__name__
    if policy.runs_in == "asyncio":
        rule = f"write `async def {name}(...)`, or leave runs_in out to run a plain def in a thread"
    else:
        rule = f"write a plain `def {name}(...)`, which may call asyncio.run() or trio.run()"
    validation.refuse("runs_in", policy.runs_in, rule)
