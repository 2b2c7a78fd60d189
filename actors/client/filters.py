"""The filters that `find` and the bulk operations share."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypedDict

from actors.model import validation
from actors.model.causes import GROUP_ID, ErrorGroup
from actors.model.errors import ConfigError
from actors.model.history import MAX_MESSAGE
from actors.model.limiter import Scope
from actors.model.states import State
from actors.store.search.filter import Filter
from actors.tasks.task import AnyTask, HasId, Task


class Filters(TypedDict, total=False):
    """What `find` takes. It changes nothing, so None may stand for "any"."""

    state: State | str | None
    task: AnyTask | str | None
    queue: str | None
    key: str | None
    parent: HasId | int | None
    tag: str | None
    unique_key: str | None
    error: str | None
    error_group: ErrorGroup | str | None
    since: datetime | None
    until: datetime | None


class ScopeFilters(TypedDict, total=False):
    """What `pause` takes."""

    task: AnyTask | str
    queue: str
    key: str


class BulkFilters(ScopeFilters, total=False):
    """What `cancel_all`, `replay_all`, `run_all_now` and `purge` take."""

    state: State | str
    parent: HasId | int
    tag: str
    unique_key: str
    error: str
    error_group: ErrorGroup | str
    since: datetime
    until: datetime


def job_id(option: str, job: object) -> int:
    return validation.integer(option, getattr(job, "id", job), 0, validation.MAX_ID)


def read_before(before: object) -> int:
    """The id that a page of jobs lies below. With none given, it is the first page."""
    return validation.MAX_ID if before is None else job_id("before", before)


def _state(option: str, value: object) -> str:
    state = str(value).lower()
    validation.refuse_unknown([state], map(str, State), "state")
    return state


def _task(option: str, value: object) -> str:
    return validation.name(option, value.name if isinstance(value, Task) else value)


def _key(option: str, value: object) -> str:
    return validation.name(option, value, validation.MAX_KEY_BYTES)


def _error(option: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        validation.refuse(option, value, "give part of an error's type or message, as a string")
    return validation.storable(value, 2 * MAX_MESSAGE)  # As errors are stored.


def _error_group(option: str, value: object) -> str:
    group = value.id if isinstance(value, ErrorGroup) else value
    if not isinstance(group, str) or not GROUP_ID.fullmatch(group):
        validation.refuse(option, value, "give an ErrorGroup or its id, which is 16 hex digits")
    return group


_CHECKS: dict[str, validation.Check] = {
    "state": _state,
    "task": _task,
    "queue": validation.name,
    "key": _key,
    "parent": job_id,
    "tag": validation.name,
    "unique_key": _key,
    "error": _error,
    "error_group": _error_group,
    "since": validation.instant,
    "until": validation.instant,
}


def read_filter(filters: Mapping[str, Any]) -> Filter:
    validation.refuse_unknown(filters, _CHECKS, "filter")
    given = {name: _CHECKS[name](name, x) for name, x in filters.items() if x is not None}
    return Filter(parent_id=given.pop("parent", None), **given)


def read_strict_filter(filters: Mapping[str, Any]) -> Filter:
    """The filter of a call that changes jobs, where a missing value must not widen the match.

    `JobInfo.key` is None for a job without a key, so `cancel_all(key=info.key)` is an easy slip.
    """
    match = read_filter(filters)
    for name, value in filters.items():
        if value is None:
            kind = "age" if name in ("since", "until") else name
            raise ConfigError(
                f"{name}=None would match jobs of every {kind}; "
                f"give a value, or leave `{name}=` out if that is what you mean"
            )
    return match


def scope_of(match: Filter) -> Scope:
    """The pause that has the filter's queue, task and key."""
    if match == Filter():
        raise ConfigError("name a queue, a task or a key")
    return Scope(match.queue or "", match.task or "", match.key or "")
