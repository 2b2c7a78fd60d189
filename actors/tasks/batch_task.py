"""The `batch_task` decorator: a job for each row, and one call of the function for many."""

import collections.abc
import contextlib
import functools
import operator
import sys
import typing
from collections.abc import Callable, Coroutine, Sequence
from functools import cached_property
from inspect import Parameter
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, Unpack, get_args, overload

from actors.model import validation
from actors.model.errors import ConfigError, PayloadError
from actors.model.policy import Batching, TaskPolicy
from actors.model.validation import Duration
from actors.tasks.annotations import annotations_of, signature_of, unaliased
from actors.tasks.codec import Codec
from actors.tasks.decorator import CommonOptions, TaskOptions, read_declaration
from actors.tasks.parameters import Parameters
from actors.tasks.plain import PLAIN_WRITERS, load
from actors.tasks.task import Call, Task

Row = TypeVar("Row")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)
R_co = TypeVar("R_co", covariant=True)

MAX_SIZE = 10_000

_LISTS = (list, collections.abc.Sequence, collections.abc.Collection, collections.abc.Iterable)
_REFUSED_OPTIONS = {
    "ordered": "an ordered key runs one job at a time; for one call at a time, "
    "use max_concurrent_per_key=1",
    "finalize": "the jobs of a batch have no children to wait for",
    "abort": "the jobs of a batch have no children to clean up after",
}


def _one_row(row: Any) -> None:
    """The signature that `bind` has."""


class RowParameters(Parameters):
    """A job holds one row, under the name "row", whatever the function calls its list."""

    def __init__(self, function: Callable[..., Any], owner: str) -> None:
        super().__init__(_one_row, owner)
        self._of_batch = function

    @cached_property
    def types(self) -> dict[str, Any]:
        return self.types_from(annotations_of(self._of_batch, self._owner))

    def types_from(self, hints: dict[str, Any]) -> dict[str, Any]:
        """The types of one row and of one result."""
        [name] = signature_of(self._of_batch).parameters
        rows, returned = hints.get(name, Any), hints.get("return", Any)
        row = self._item_of(rows, f"annotate it as `{name}: list[Row]`")
        rule = "annotate what it returns as `list[Result | Exception]`, or as `None`"
        items = [self._item_of(each, rule) for each in _members(returned) if each is not NoneType]
        results = [kind for item in items for kind in _members(item) if not _is_error(kind)]
        return {"row": row, "return": functools.reduce(operator.or_, results or [NoneType])}

    def _item_of(self, kind: Any, rule: str) -> Any:
        kind = unaliased(kind)
        if kind is not Any and (typing.get_origin(kind) or kind) not in _LISTS:
            label = kind.__name__ if isinstance(kind, type) else kind
            raise ConfigError(f"{self._owner}: a batch is a list, and not {label}; {rule}")
        item = (*get_args(kind), Any)[0]
        return NoneType if item is None else item

    def _write(self, bound: dict[str, Any], codec: Codec) -> tuple[str, dict[str, Any]]:
        try:
            return super()._write(bound, codec)
        except PayloadError as error:
            kind = unaliased(self.types["row"])
            takes_list = kind is Any or (typing.get_origin(kind) or kind) in _LISTS
            if takes_list or not isinstance(bound.get("row"), list):
                raise
            advice = "bind takes one row; for several, write enqueue_many(map(task.bind, rows))"
            raise PayloadError(f"{error}; {advice}") from None

    def read_row(self, stored: str | bytes, codec: Codec) -> Any:
        """Any name will do, so that a task of one argument can become a batch task."""
        data, kind = load(stored, f"{self._owner}: the call"), self.types["row"]
        if not isinstance(data, dict) or len(data) != 1:
            raise PayloadError(f"{self._owner} takes one row, and not {validation.brief(data)}")
        [row] = data.values()
        if type(row) is kind and kind in PLAIN_WRITERS:  # It spares every row its label.
            return row
        return codec.read(row, kind, self._argument("row"))


def _members(kind: Any) -> list[Any]:
    if typing.get_origin(unaliased(kind)) in (typing.Union, UnionType):
        return [member for each in get_args(unaliased(kind)) for member in _members(each)]
    return [kind]


def _is_error(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseException)


class BatchTask(Task[[Row], T_co, R_co], Generic[Row, T_co, R_co]):
    """A task whose function takes a list of rows. Each job is one `Row`, and gives one `R_co`."""

    batching: Batching
    parameters: RowParameters

    def __init__(
        self,
        function: Callable[..., T_co],
        policy: TaskPolicy,
        batching: Batching,
        implicit_alias: str | None = None,
    ) -> None:
        super().__init__(function, policy, implicit_alias)
        self.batching = batching
        self.parameters = RowParameters(function, f"task {self.name!r}")

    if TYPE_CHECKING:

        def __call__(self, rows: list[Row], /) -> T_co: ...  # type: ignore[override]

        def bind(self, row: Row) -> Call[R_co]: ...

    def function_of(self, phase: int) -> Callable[..., Any]:
        return self.function

    @cached_property
    def result_type(self) -> Any:
        """A call that returns None gives that to each of its jobs."""
        return self.value_type if self.value_type is Any else self.value_type | None


_Results = Sequence[R | Exception] | None


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[[list[Row]], Coroutine[Any, Any, None]], /
    ) -> BatchTask[Row, Coroutine[Any, Any, None], None]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Row]], Coroutine[Any, Any, _Results[R]]], /
    ) -> BatchTask[Row, Coroutine[Any, Any, _Results[R]], R]: ...
    @overload
    def __call__(self, function: Callable[[list[Row]], None], /) -> BatchTask[Row, None, None]: ...
    @overload
    def __call__(
        self, function: Callable[[list[Row]], _Results[R]], /
    ) -> BatchTask[Row, _Results[R], R]: ...


@overload
def batch_task(
    *, size: int = ..., max_wait: Duration = ..., **policy: Unpack[CommonOptions]
) -> _Decorator: ...
@overload
def batch_task(
    function: Callable[[list[Row]], R],
    /,
    *,
    size: int = ...,
    max_wait: Duration = ...,
    **policy: Unpack[CommonOptions],
) -> BatchTask[Row, R, Any]: ...
def batch_task(
    function: Any = None, /, *, size: int = 100, max_wait: Duration = 1.0, **options: Any
) -> Any:
    """Make a task of a function that takes a list of rows. `bind(row)` makes a job of one.

    Up to `size` jobs of one key run as one call, and fewer once one has waited for `max_wait`.
    The function returns a list with a result or an exception for each row, or else None.
    """
    if function is None:
        return functools.partial(batch_task, size=size, max_wait=max_wait, **options)
    known = [*TaskOptions.__annotations__, "finalize", "size", "max_wait"]
    validation.refuse_unknown(options, known)
    policy, alias = read_declaration(function, options, sys._getframe(1))
    owner = f"task {policy.name!r}"
    try:
        batching = Batching(
            validation.integer("size", size, 1, MAX_SIZE), validation.seconds("max_wait", max_wait)
        )
        for option, why in _REFUSED_OPTIONS.items():
            if getattr(policy, option):
                raise ConfigError(f"a batch task cannot have {option}: {why}")
        _check_signature(function)
    except ConfigError as error:
        validation.blame(owner, error)
    task: BatchTask[Any, Any, Any] = BatchTask(function, policy, batching, alias)
    hints = {}
    with contextlib.suppress(ConfigError):  # They may name a class that is defined further down.
        hints = annotations_of(function, owner)
    task.parameters.types_from(hints)
    return task


def _check_signature(function: Callable[..., Any]) -> None:
    positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    match list(signature_of(function).parameters.values()):
        case [only] if only.kind in positional and only.default is Parameter.empty:
            return
    raise ConfigError(
        f"write `def {function.__name__}(rows: list[Row])`: a batch task has one parameter, "
        "with no default; put all that a job needs in its row"
    )
