"""Named limits, which tasks share, and what jobs cost under them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache

from actors.model import rates, validation
from actors.model.errors import ConfigError
from actors.model.rates import Rate

MAX_COST = 2**53
"""Exact in JSON and in a float."""

Costs = Mapping[str, int]
"""By the name of the limit. A job costs 1 under any that is left out."""


@dataclass(frozen=True, init=False)
class Limit:
    """A rate, a cap or both, shared by every task that lists it, and counted in jobs' costs."""

    name: str
    rate: Rate | None
    max_concurrent: int | None
    per_key: bool

    def __init__(
        self,
        name: str,
        rate: Rate | str | None = None,
        max_concurrent: int | None = None,
        per_key: bool = False,
    ) -> None:
        validation.name("name", name)
        try:
            if rate is None and max_concurrent is None:
                raise ConfigError("give it a rate, a max_concurrent or both")
            if max_concurrent is not None:
                validation.integer("max_concurrent", max_concurrent, 1, MAX_COST)
            rate, per_key = rates.rate("rate", rate), validation.flag("per_key", per_key)
        except ConfigError as error:
            validation.blame(f"limit {name!r}", error)
        vars(self).update(name=name, rate=rate, max_concurrent=max_concurrent, per_key=per_key)


def largest_cost(rate: Rate | None, cap: int | None) -> int:
    """The most that one job can cost, and still ever start."""
    return min(rate.most_in_window if rate else MAX_COST, cap or MAX_COST)


def check_limits(option: str, given: object) -> tuple[Limit, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        validation.refuse(option, given, "give a list, as in limits=[actors.Limit(...)]")
    by_name: dict[str, Limit] = {}
    for limit in given:
        validation.instance_of(Limit)(option, limit)
        if by_name.setdefault(limit.name, limit) != limit:
            raise ConfigError(f"two different limits are named {limit.name!r}")
    return tuple(by_name.values())


def limit_name(option: str, limit: object) -> str:
    if not isinstance(limit, Limit | str):
        validation.refuse(option, limit, "give an actors.Limit, or its name")
    return limit.name if isinstance(limit, Limit) else validation.name(option, limit)


def write_costs(option: str, given: object) -> str | None:
    if not isinstance(given, Mapping):
        validation.refuse(option, given, "give a mapping of limits, as in cost={tokens: 1200}")
    costs = {
        limit_name(option, limit): validation.integer(option, cost, 0, MAX_COST)
        for limit, cost in given.items()
    }
    return json.dumps(costs) if costs else None


@lru_cache(maxsize=4096)
def read_costs(text: str | None) -> Costs:
    costs: Costs = json.loads(text) if text else {}
    return costs


def refuse_unlisted(names: Iterable[str], limits: Iterable[Limit]) -> None:
    listed = [limit.name for limit in limits]
    for name in names:
        if name not in listed:
            raise ConfigError(f"limit {name!r} is not among its limits={listed}")


def check_costs(text: str, limits: tuple[Limit, ...]) -> None:
    """Refuse costs that a task does not count, or that its limits could never admit."""
    costs = read_costs(text)
    refuse_unlisted(costs, limits)
    for limit in limits:
        most = largest_cost(limit.rate, limit.max_concurrent)
        if costs.get(limit.name, 1) > most:
            raise ConfigError(
                f"a cost of {costs[limit.name]} could never start, "
                f"since limit {limit.name!r} admits at most {most} at once"
            )
