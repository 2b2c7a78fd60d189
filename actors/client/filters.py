"""The filters that `find` and the bulk operations share."""

from typing import TypedDict

from actors.rules import values
from actors.rules.errors import ConfigError
from actors.rules.gate import Scope
from actors.rules.states import State
from actors.store.queries import Filter
from actors.tasks.call import HasId
from actors.tasks.task import AnyTask, Task


class Filters(TypedDict, total=False):
    state: State | str | None
    task: AnyTask | str | None
    queue: str | None
    key: str | None
    parent: HasId | int | None


def job_id(option: str, job: object) -> int:
    return values.integer(option, getattr(job, "id", job), 0, values.MAX_ID)


def read_filter(filters: Filters) -> Filter:
    values.refuse_unknown(filters, Filters.__annotations__, "filter")
    state, task, queue, key, parent = map(filters.get, ("state", "task", "queue", "key", "parent"))
    if state is not None:
        state = str(state).lower()
        values.refuse_unknown([state], map(str, State), "state")
    task = task.name if isinstance(task, Task) else task
    return Filter(
        state,
        None if task is None else values.name("task", task),
        None if queue is None else values.name("queue", queue),
        None if key is None else values.name("key", key, values.MAX_KEY_BYTES),
        None if parent is None else job_id("parent", parent),
    )


def read_scope(queue: str | None, task: AnyTask | str | None, key: str | None) -> Scope:
    match = read_filter({"queue": queue, "task": task, "key": key})
    if match == Filter():
        raise ConfigError("name a queue, a task or a key")
    return Scope(match.queue or "", match.task or "", match.key or "")
