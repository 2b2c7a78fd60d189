"""The filters that `find` and the bulk operations share."""

from collections.abc import Mapping
from typing import Any, TypedDict

from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.limiter import Scope
from actors.model.states import State
from actors.store.jobs.find import Filter
from actors.tasks.call import HasId
from actors.tasks.task import AnyTask, Task


class Filters(TypedDict, total=False):
    """What `find` takes. It changes nothing, so None may stand for "any"."""

    state: State | str | None
    task: AnyTask | str | None
    queue: str | None
    key: str | None
    parent: HasId | int | None


class ScopeFilters(TypedDict, total=False):
    """What `pause` takes."""

    task: AnyTask | str
    queue: str
    key: str


class BulkFilters(ScopeFilters, total=False):
    """What `cancel_all`, `replay_all` and `purge` take."""

    state: State | str
    parent: HasId | int


def job_id(option: str, job: object) -> int:
    return validation.integer(option, getattr(job, "id", job), 0, validation.MAX_ID)


def read_filter(filters: Mapping[str, Any]) -> Filter:
    validation.refuse_unknown(filters, Filters.__annotations__, "filter")
    state, task, queue, key, parent = map(filters.get, ("state", "task", "queue", "key", "parent"))
    if state is not None:
        state = str(state).lower()
        validation.refuse_unknown([state], map(str, State), "state")
    task = task.name if isinstance(task, Task) else task
    return Filter(
        state,
        None if task is None else validation.name("task", task),
        None if queue is None else validation.name("queue", queue),
        None if key is None else validation.name("key", key, validation.MAX_KEY_BYTES),
        None if parent is None else job_id("parent", parent),
    )


def read_strict_filter(filters: Mapping[str, Any]) -> Filter:
    """The filter of a call that changes jobs, where a missing value must not widen the match.

    `JobInfo.key` is None for a job without a key, so `cancel_all(key=info.key)` is an easy slip.
    """
    match = read_filter(filters)
    for name, value in filters.items():
        if value is None:
            raise ConfigError(
                f"{name}=None would match jobs of every {name}; "
                f"give a {name}, or leave `{name}=` out if that is what you mean"
            )
    return match


def scope_of(match: Filter) -> Scope:
    """The pause that has the filter's queue, task and key."""
    if match == Filter():
        raise ConfigError("name a queue, a task or a key")
    return Scope(match.queue or "", match.task or "", match.key or "")
