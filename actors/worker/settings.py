"""A worker's options, checked before anything is written."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypedDict

from actors import cgroups
from actors.model import overrides, validation
from actors.model.errors import ConfigError
from actors.model.limit import check_limits
from actors.model.limiter import Scope
from actors.model.policy import QueuePolicy, Retention, SharedPolicy
from actors.model.pressure import PressureSource
from actors.model.recycle import Recycle
from actors.model.validation import (
    Check,
    Checked,
    Duration,
    at_least_one,
    blame,
    instance_of,
    option,
    optional,
    positive_seconds,
)
from actors.store.claim.request import LocalCap
from actors.tasks.schedule import Schedule
from actors.tasks.task import AnyTask, Task
from actors.worker.handlers import django_connections
from actors.worker.handlers.context import Middleware


class WorkerOptions(TypedDict, total=False):
    """`Settings` as `open_worker` takes them."""

    concurrency: int
    processes: int | None
    channel_capacity: int
    finalize_batch: int
    queues: Iterable[str] | None
    queue_policies: Mapping[str, QueuePolicy] | None
    lease: Duration
    grace: Duration
    state: Iterable[object]
    middleware: Iterable[Middleware]
    schedules: Iterable[Schedule]
    pressure: Iterable[PressureSource]
    retention: Retention
    recycle: Recycle


def _each(check: Check) -> Check:
    def check_all(name: str, given: object) -> tuple[Any, ...]:
        if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
            validation.refuse(name, given, "give a list")
        return tuple(check(name, each) for each in given)

    return check_all


def _queues(name: str, given: object) -> frozenset[str]:
    if not (names := frozenset(_each(validation.name)(name, given))):
        validation.refuse(
            name, given, "name at least one queue, or leave the option out to serve all"
        )
    return names


def _queue_policies(name: str, given: object) -> dict[Scope, SharedPolicy]:
    if not isinstance(given, Mapping):
        validation.refuse(name, given, "give a mapping of queue names to actors.QueuePolicy(...)")
    policies = {}
    for queue, policy in given.items():
        try:
            scope = Scope(queue=validation.name("name", queue))
            policies[scope] = instance_of(QueuePolicy)("policy", policy).shared()
        except ConfigError as error:
            blame(f"queue {validation.brief(queue)}", error)
    return policies


def _middleware(name: str, given: Any) -> object:
    try:
        inspect.signature(given, follow_wrapped=False).bind("job", "call_next")
    except TypeError:
        validation.refuse(name, given, "give functions like `async def m(job, call_next)`")
    return given


def _pressure_source(name: str, given: Any) -> object:
    is_source = isinstance(given, PressureSource)
    if not (is_source and isinstance(given.name, str) and callable(given.value)):
        validation.refuse(name, given, "give actors.PressureSource(name, function)")
    return given


def _schedules(name: str, given: object) -> tuple[Schedule, ...]:
    schedules: tuple[Schedule, ...] = _each(instance_of(Schedule))(name, given)
    names = [each.name for each in schedules]
    if repeated := [each for each in names if names.count(each) > 1]:
        raise ConfigError(f"two schedules are named {repeated[0]!r}")
    return schedules


@dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    concurrency: int = option(100, at_least_one)
    processes: int | None = option(None, optional(at_least_one))
    channel_capacity: int = option(1000, at_least_one)
    finalize_batch: int = option(500, at_least_one)
    queues: frozenset[str] | None = option(None, optional(_queues))
    queue_policies: Mapping[Scope, SharedPolicy] | None = option(None, optional(_queue_policies))
    lease: float = option(15.0, positive_seconds)
    grace: float = option(30.0, validation.patience)
    state: tuple[object, ...] = option((), _each(lambda name, given: given))
    middleware: tuple[Middleware, ...] = option((), _each(_middleware))
    schedules: tuple[Schedule, ...] = option((), _schedules)
    pressure: tuple[PressureSource, ...] = option((), _each(_pressure_source))
    retention: Retention = option(Retention(), instance_of(Retention))
    recycle: Recycle = option(Recycle(), instance_of(Recycle))

    @property
    def beat(self) -> float:
        """The time between heartbeats, and the longest wait before the store is tried again."""
        return beat_for(self.lease)

    @cached_property
    def pool_size(self) -> int:
        """How many child processes the worker has, if any task runs in one."""
        return min(self.processes or cgroups.usable_cores(), self.concurrency)


def beat_for(lease: float) -> float:
    return min(1.0, lease / 5)


def read_settings(options: Mapping[str, Any]) -> Settings:
    """The options of `open_worker`, with any flags of `actors worker` on top."""
    flags = overrides.current.get() or overrides.Overrides()
    options = {**flags.project_options, **options, **flags.worker_options}
    if django_connections.is_in_use():
        options.setdefault("concurrency", django_connections.DEFAULT_CONCURRENCY)
    if flags.project_schedules:
        own = _schedules("schedules", options.get("schedules", ()))
        options["schedules"] = {x.name: x for x in (*flags.project_schedules, *own)}.values()
    for name, kind, bounds in (
        ("retention", Retention, flags.retention_bounds),
        ("recycle", Recycle, flags.recycle_bounds),
    ):
        options[name] = replace(instance_of(kind)(name, options.get(name, kind())), **bounds)
    settings: Settings = validation.build(Settings, options)
    return settings


def index_tasks(tasks: Iterable[AnyTask]) -> dict[str, AnyTask]:
    """Each task under every name that it serves: its own, and its aliases."""
    by_name: dict[str, AnyTask] = {}
    for task in _each(lambda name, given: given)("tasks", tasks):
        if not isinstance(task, Task):
            validation.refuse("tasks", task, "each must be a function decorated with @actors.task")
        if by_name.setdefault(task.name, task) is not task:
            raise ConfigError(f"two tasks are named {task.name!r}; give one @task(name=...)")
        task.result_type, task.value_type  # noqa: B018 - Resolving them raises if they are bad.
    own = list(by_name.values())
    for task in own:
        for alias in task.policy.aliases:
            if (other := by_name.setdefault(alias, task)) is not task:
                raise ConfigError(
                    f"task {task.name!r} has the alias {alias!r}, but task {other.name!r} serves "
                    "that name too; remove one of the two"
                )
    return {task.implicit_alias: task for task in own if task.implicit_alias} | by_name


def declared_policies(
    tasks: Mapping[str, AnyTask], settings: Settings
) -> dict[Scope, SharedPolicy]:
    """What this worker's code says of its tasks, their named limits, and queues."""
    policies = dict(settings.queue_policies or {})
    for task in tasks.values():
        names = [name for name in tasks if tasks[name] is task] if task.policy.limits else []
        aliases = tuple(sorted(set(names) - {task.name}))
        shared = replace(task.policy.shared(), batching=task.batching, aliases=aliases)
        policies[Scope(task=task.name)] = shared
    for limit in check_limits("limits", [x for task in tasks.values() for x in task.policy.limits]):
        policies[Scope.of_limit(limit.name)] = SharedPolicy.of_limit(limit)
    return policies


def local_caps(tasks: Mapping[str, AnyTask], settings: Settings) -> list[LocalCap]:
    names: dict[AnyTask, set[str]] = {}
    for name, task in tasks.items():
        names.setdefault(task, set()).add(name)
    caps = [
        LocalCap(frozenset(names[task]), most)
        for task in names
        if (most := task.policy.max_in_flight)
    ]
    if in_processes := [name for name, task in tasks.items() if "process" in task.places]:
        caps.append(LocalCap(frozenset(in_processes), settings.pool_size, is_lent=True))
    return caps
