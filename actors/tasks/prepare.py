"""Checking calls, and putting them as the store takes them."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.limit import check_costs
from actors.model.work import Entry, NewJob
from actors.tasks.call_options import write_headers
from actors.tasks.codec import DEFAULT_CODEC, Codec
from actors.tasks.task import Call

R_co = TypeVar("R_co", covariant=True)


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
