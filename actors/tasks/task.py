"""The `task` decorator."""

import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import cached_property
from types import FrameType
from typing import (
    Any,
    Generic,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    overload,
)

import cattrs

from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.limit import Limit
from actors.model.policy import Batching, Breaker, Ordered, Retention, Retry, RunsIn, TaskPolicy
from actors.model.rates import Rate
from actors.model.states import Phase
from actors.model.validation import Duration, blame, build
from actors.model.work import Placement
from actors.tasks import places
from actors.tasks.annotations import annotations_of, signature_of
from actors.tasks.call import Call
from actors.tasks.codec import codec_for
from actors.tasks.module_names import module_names
from actors.tasks.names import check_default_name
from actors.tasks.parameters import Parameters

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)
R_co = TypeVar("R_co", covariant=True)


class Task(Generic[P, T_co, R_co]):
    """A function with a policy. `T_co` is what calling it gives, `R_co` what its jobs give."""

    batching: Batching | None = None
    bind_foreign: "Callable[[Any], Call[Any]] | None" = None
    """Binds an inbox row's arguments, for an integration whose jobs store more than those."""

    def __init__(
        self, function: Callable[P, T_co], policy: TaskPolicy, implicit_alias: str | None = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.policy = policy
        self.name = policy.name
        self.implicit_alias = implicit_alias
        """The name by which its module was reached, if another. Jobs may be stored under it."""
        self.places = [places.place_of(self.function_of(phase), policy) for phase in Phase]
        """Where the function of each phase runs."""
        self.needs_key = policy.shared().limits_keys or any(x.per_key for x in policy.limits)
        self.parameters = Parameters(function, f"task {self.name!r}")
        self._placement = Placement(
            policy.queue,
            policy.name,
            rank=-policy.priority,
            timeout=policy.timeout,
            fail_fast=int(policy.fail_fast),
            ordered=1 if policy.ordered else None,
        )

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T_co:
        """Run the function here and now, as if it were not a task."""
        return self.function(*args, **kwargs)

    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[R_co]:
        """A call with these arguments. Changing them afterwards does not change the call."""
        arguments, bound = self.parameters.bind(args, kwargs)
        return Call(self, self._placement, arguments, bound)

    def bind_json(
        self, arguments: dict[str, Any], converter: cattrs.Converter | None = None
    ) -> Call[R_co]:
        """A call from arguments by name as plain JSON data, the form that `JobInfo` shows.

        If the client has a `converter`, give the same.
        """
        codec = codec_for(converter, cached=True).for_foreign_json
        args, kwargs = self.parameters.convert(arguments, codec)
        return self.bind(*args, **kwargs)

    def function_of(self, phase: int) -> Callable[..., Any] | None:
        if phase == Phase.RUN:
            return self.function
        return self.policy.finalize if phase == Phase.FINALIZE else self.policy.abort

    @cached_property
    def value_type(self) -> Any:
        """The type that the function returns."""
        return self.parameters.types["return"]

    @cached_property
    def result_type(self) -> Any:
        return self._finalize_types.get("return", Any) if self.policy.finalize else self.value_type

    @cached_property
    def child_type(self) -> Any:
        """The `T` of finalize's `Children[T]`."""
        assert self.policy.finalize
        names = list(signature_of(self.policy.finalize).parameters)
        kind = self._finalize_types.get(names[:2][-1])
        return (*get_args(kind), *get_args(getattr(kind, "__value__", None)), Any)[0]  # An alias.

    @cached_property
    def _finalize_types(self) -> dict[str, Any]:
        assert self.policy.finalize
        return annotations_of(self.policy.finalize, f"finalize of task {self.name!r}")


AnyTask = Task[..., Any, Any]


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
