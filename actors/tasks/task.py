"""Tasks, and their calls: a task with arguments and options, not yet stored."""

import functools
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import cached_property
from typing import (
    Any,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
)

from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.limit import Limit
from actors.model.policy import Batching, TaskPolicy
from actors.model.states import Phase
from actors.model.validation import Duration
from actors.model.work import JobRef, NeededId, Placement
from actors.tasks import places
from actors.tasks.annotations import annotations_of, signature_of, unaliased
from actors.tasks.call_options import INDEX_AND_CHECK
from actors.tasks.codec import Converter, codec_for
from actors.tasks.parameters import Parameters

P = ParamSpec("P")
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

    def bind(self, /, *args: P.args, **kwargs: P.kwargs) -> "Call[R_co]":
        """A call with these arguments. Changing them afterwards does not change the call."""
        arguments, bound = self.parameters.bind(args, kwargs)
        return Call(self, self._placement, arguments, bound)

    def bind_json(
        self, arguments: dict[str, Any], converter: Converter | None = None
    ) -> "Call[R_co]":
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
        return (*get_args(unaliased(kind)), Any)[0]

    @cached_property
    def _finalize_types(self) -> dict[str, Any]:
        assert self.policy.finalize
        return annotations_of(self.policy.finalize, f"finalize of task {self.name!r}")


AnyTask = Task[..., Any, Any]


class HasId(Protocol):
    @property
    def id(self) -> int: ...


class CallOptions(TypedDict, total=False):
    queue: str
    priority: int
    timeout: Duration | None
    fail_fast: bool
    delay: Duration | None
    run_at: datetime | None
    expires_in: Duration | None
    key: str | None
    unique_key: str | None
    unique_for: Duration | None
    on_duplicate: Literal["keep", "replace"]
    max_delay: Duration | None
    depends_on: "Iterable[HasId | int | Call[Any]]"
    headers: Mapping[str, str]
    tags: Iterable[str]
    cost: Mapping[Limit, int] | Mapping[str, int]


class Call(Generic[R_co]):
    """Made by `Task.bind`. Immutable: `options` returns a new one."""

    __slots__ = ("_arguments", "_bound", "_depends_on", "_placement", "task")

    def __init__(
        self,
        task: AnyTask,
        placement: Placement,
        arguments: str | None,
        bound: dict[str, Any] | None,
        depends_on: "tuple[int | Call[Any], ...]" = (),
    ) -> None:
        self.task = task
        self._placement = placement
        self._arguments = arguments
        self._bound = bound
        self._depends_on = depends_on

    def __repr__(self) -> str:
        return f"<Call {self.task.name} {validation.brief(self._arguments or self._bound)}>"

    def options(self, /, **options: Unpack[CallOptions]) -> "Call[R_co]":
        """A copy of this call with these options set."""
        parts: list[Any] = list(self._placement)
        depends_on = self._depends_on
        try:
            for name, value in options.items():
                if name in INDEX_AND_CHECK:
                    index, check = INDEX_AND_CHECK[name]
                    parts[index] = check(name, value)
                elif name == "depends_on":
                    depends_on = _dependencies(value)
                else:
                    validation.refuse_unknown([name], CallOptions.__annotations__)
            placement = tuple.__new__(Placement, parts)
            if placement.delay is not None and placement.run_at is not None:
                raise ConfigError("give delay or run_at, not both")
        except ConfigError as error:
            validation.blame(f"task {self.task.name!r}", error)
        return Call(self.task, placement, self._arguments, self._bound, depends_on)


def _dependencies(given: object) -> tuple[int | Call[Any], ...]:
    if not isinstance(given, Iterable):
        validation.refuse("depends_on", given, "give a list of jobs, ids or calls")
    return tuple(each if isinstance(each, Call) else _needed_id(each) for each in given)


def _needed_id(job: object) -> int:
    job_id = validation.integer("depends_on", getattr(job, "id", job), 1, validation.MAX_ID)
    if not isinstance(ref := getattr(job, "_ref", None), JobRef):
        return job_id
    needed = NeededId(job_id)
    needed.ref = ref
    return needed
