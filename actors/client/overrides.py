"""The arguments of `set_limit` and `reset_limit`."""

from typing import Literal, NamedTuple

from actors.model import rates, validation
from actors.model.errors import ConfigError
from actors.model.limit import MAX_COST, Limit, limit_name
from actors.model.limiter import Scope
from actors.model.policy import Override
from actors.model.rates import Rate
from actors.tasks.task import AnyTask, Task


class Target(NamedTuple):
    scope: Scope
    is_surely_real: bool  # Whether it was given as an object, and so cannot be mistyped.


def read_target(
    task: AnyTask | str | None, queue: str | None, limit: Limit | str | None, key: str | None
) -> Target:
    if [task, queue, limit].count(None) != 2:
        raise ConfigError("give exactly one of task=, queue= and limit=, and perhaps a key=")
    key = "" if key is None else validation.name("key", key, validation.MAX_KEY_BYTES)
    if limit is not None:
        return Target(Scope.of_limit(limit_name("limit", limit), key), isinstance(limit, Limit))
    if queue is not None:
        return Target(Scope(validation.name("queue", queue), "", key), False)
    name = task.name if isinstance(task, Task) else validation.name("task", task)
    return Target(Scope("", name, key), isinstance(task, Task))


def read_override(rate: Rate | str | None, max_concurrent: int | None) -> Override:
    if rate is None and max_concurrent is None:
        raise ConfigError("give a rate, a max_concurrent or both; reset_limit() ends an override")
    if max_concurrent is not None:
        validation.integer("max_concurrent", max_concurrent, 0, MAX_COST)
    lifted: Literal["none"] = "none"
    return Override(lifted if rate == lifted else rates.rate("rate", rate), max_concurrent)
