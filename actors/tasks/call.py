"""Calls: a task with arguments and options, not yet stored."""

import json
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypedDict, TypeVar, Unpack

from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.limit import Limit, check_costs
from actors.model.validation import Duration
from actors.model.work import Entry, JobRef, NeededId, NewJob, Placement
from actors.tasks.call_options import INDEX_AND_CHECK, write_headers
from actors.tasks.codec import DEFAULT_CODEC, Codec

if TYPE_CHECKING:
    from actors.tasks.task import AnyTask

R_co = TypeVar("R_co", covariant=True)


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
        task: "AnyTask",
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


def not_a_call(what: str, given: object) -> ConfigError:
    return ConfigError(
        f"{what} is {validation.brief(given)}, not a call: "
        "write resize.bind(path), not resize(path) or resize"
    )


def list_calls(calls: Iterable[Call[R_co]]) -> list[Call[R_co]]:
    if isinstance(calls, Call):
        raise ConfigError("give a list of calls, as in [resize.bind(path)]")
    return list(calls)


def prepare(
    calls: list[Call[Any]],
    codec: Codec,
    headers: Callable[[], Mapping[str, str]] | None = None,
) -> list[NewJob]:
    """The calls as the store takes them, or an error that names the first bad one."""
    jobs: list[NewJob] = []
    positions: dict[int, int] = {}
    for call in calls:
        if not isinstance(call, Call):
            raise not_a_call(f"entry {len(jobs)}", call)
        placement, arguments = call._placement, call._arguments
        if call._bound is not None and (arguments is None or codec is not DEFAULT_CODEC):
            arguments = call.task.parameters.write(call._bound, codec)
        assert arguments is not None
        if call.task.needs_key and not placement.key:
            why = "is ordered by key" if placement.ordered else "has limits per key"
            raise ConfigError(f"task {placement.task!r} {why}, so its calls need .options(key=...)")
        if placement.costs:
            try:
                check_costs(placement.costs, call.task.policy.limits)
            except ConfigError as error:
                validation.blame(f"task {placement.task!r}", error)
        if placement.replace and placement.unique_key is None:
            raise ConfigError(f'task {placement.task!r}: on_duplicate="replace" needs a unique_key')
        if placement.unique_for and placement.unique_key is None:
            raise ConfigError(f"task {placement.task!r}: unique_for needs a unique_key")
        if placement.max_delay is not None and not placement.replace:
            raise ConfigError(f'task {placement.task!r}: max_delay needs on_duplicate="replace"')
        needs: tuple[int | Entry, ...] = ()
        if call._depends_on:
            positions = positions or {id(each): n for n, each in enumerate(calls)}
            needs = tuple(_locate(each, positions, len(jobs), call) for each in call._depends_on)
        jobs.append(tuple.__new__(NewJob, (placement, arguments, needs)))  # Twice as fast.
    return with_headers(jobs, headers()) if headers else jobs


def _locate(
    need: int | Call[Any], positions: dict[int, int], entry: int, call: Call[Any]
) -> int | Entry:
    if isinstance(need, int):
        return need
    if id(need) not in positions:
        raise ConfigError(
            f"entry {entry} ({call.task.name}) depends on {need!r}, which is not in this batch; "
            "note that .options() returns a new call"
        )
    return Entry(positions[id(need)])


def with_headers(jobs: list[NewJob], shared: Mapping[str, str]) -> list[NewJob]:
    """The jobs with these headers added to their own."""
    if not shared:
        return jobs
    merged = {
        own: write_headers("headers", {**shared, **json.loads(own or "{}")})
        for own in {placement.headers for placement, _, _ in jobs}
    }
    return [
        NewJob(each._replace(headers=merged[each.headers]), text, needs)
        for each, text, needs in jobs
    ]
