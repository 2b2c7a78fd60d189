"""The `task` decorator."""

import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from types import FrameType
from typing import (
    Any,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.limit import Limit
from actors.model.policy import Breaker, Ordered, Retention, Retry, RunsIn, TaskPolicy
from actors.model.rates import Rate
from actors.model.validation import Duration, blame, build
from actors.tasks import places
from actors.tasks.annotations import signature_of
from actors.tasks.module_names import module_names
from actors.tasks.names import check_default_name
from actors.tasks.task import Task

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class CommonOptions(TypedDict, total=False):
    """The options that a batch task has too."""

    name: str
    aliases: Iterable[str]
    queue: str
    priority: int
    timeout: Duration | None
    retry: Retry
    rate_limit: Rate | str | None
    max_concurrent: int | None
    max_in_flight: int | None
    retry_budget: Rate | str | None
    breaker: Breaker | None
    rate_limit_per_key: Rate | str | None
    max_concurrent_per_key: int | None
    retry_budget_per_key: Rate | str | None
    limits: Iterable[Limit]
    preemptible: bool
    retention: Retention | None
    runs_in: RunsIn | None


class TaskOptions(CommonOptions, total=False):
    """`TaskPolicy` as the decorator takes it. A test keeps the two in step."""

    ordered: Ordered | None
    abort: Callable[[Any], object] | None
    fail_fast: bool


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, Coroutine[Any, Any, R], R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Task[P, R, R]: ...


class _ParentDecorator(Protocol[R_co]):
    def __call__(self, function: Callable[P, T], /) -> Task[P, T, R_co]: ...


@overload
def task(
    function: Callable[P, Coroutine[Any, Any, R]], /, **policy: Unpack[TaskOptions]
) -> Task[P, Coroutine[Any, Any, R], R]: ...
@overload
def task(function: Callable[P, R], /, **policy: Unpack[TaskOptions]) -> Task[P, R, R]: ...
@overload
def task(
    *, finalize: Callable[[Any, Any], Awaitable[R]], **policy: Unpack[TaskOptions]
) -> _ParentDecorator[R]: ...
@overload
def task(
    *, finalize: Callable[[Any, Any], R], **policy: Unpack[TaskOptions]
) -> _ParentDecorator[R]: ...
@overload
def task(**policy: Unpack[TaskOptions]) -> _Decorator: ...
def task(function: Any = None, /, **policy: Any) -> Any:
    """Make a function a task. Without `runs_in`, it runs in trio if async, and else in a thread."""
    if function is None:
        return functools.partial(task, **policy)
    return Task(function, *read_declaration(function, policy, sys._getframe(1)))


def read_declaration(
    function: Any, policy: dict[str, Any], caller: FrameType
) -> tuple[TaskPolicy, str | None]:
    """A task's checked policy, and its implicit alias. `caller` applied the decorator."""
    if isinstance(function, functools.partial):
        validation.refuse("task", function, "decorate a function, and give its arguments to bind()")
    if not inspect.isroutine(function):
        validation.refuse(
            "task", function, "decorate a function; a name is given as @task(name=...)"
        )
    named, alias = "name" in policy, None
    if not named:
        module, reached_as = module_names(function)
        policy = {**policy, "name": f"{module}.{function.__name__}"}
        alias = f"{reached_as}.{function.__name__}" if reached_as != module else None
    try:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError("a generator cannot be a task; return a list instead")
        checked: TaskPolicy = build(TaskPolicy, policy)
        _check_step("finalize", checked.finalize, "value", "children")
        _check_step("abort", checked.abort, "value")
        places.check(function, checked)
        if not named:
            check_default_name(checked.name, function, caller)
    except ConfigError as error:
        blame(f"task {validation.brief(policy['name'])}", error)
    return checked, alias


def _check_step(option: str, step: Callable[..., Any] | None, *parameters: str) -> None:
    if step is None:
        return
    rule = f"give a def or an async def that takes ({', '.join(parameters)})"
    if inspect.isgeneratorfunction(step) or inspect.isasyncgenfunction(step):
        validation.refuse(option, step, rule)
    try:
        signature_of(step).bind(*parameters)
    except TypeError:
        validation.refuse(option, step, rule)
