"""Comparing stored jobs with a call, for `assert_enqueued` in each calling style."""

import contextlib
import inspect
import json
from collections.abc import Sequence
from typing import Any

from actors.client.methods import Methods
from actors.model import validation
from actors.model.errors import PayloadError
from actors.model.limit import read_costs
from actors.model.records import JobInfo, moment
from actors.model.states import State
from actors.model.work import Placement
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction
from actors.tasks.codec import Codec
from actors.tasks.prepare import not_a_call, prepare
from actors.tasks.task import AnyTask, Call

# What `JobInfo` leaves out. Its `run_at` moves with each retry, and `scheduled_for` does not.
_OPTIONS = """
    SELECT timeout, fail_fast, created_at, coalesce(scheduled_for, created_at), expires_at,
        costs
    FROM actors_jobs WHERE id = :id"""


async def find_match(client: Methods, call: Call[Any]) -> JobInfo:
    if not isinstance(call, Call):
        raise not_a_call("the second argument", call)
    misses = []
    for job in await client.find(task=call.task, limit=validation.MAX_COUNT):
        if not (differences := await _differences(client, job, call)):
            return job
        misses.append(f"job {job.id}: {'; '.join(differences)}")
    raise AssertionError("\n".join([f"no job matches {call!r}", *misses[:10]]))


async def _differences(client: Methods, job: JobInfo, call: Call[Any]) -> list[str]:
    [(place, text, _)] = prepare([call.options(depends_on=())], client._codec)
    defaults = _defaults(call.task, client._codec)
    wanted = {
        "task": place.task,
        "arguments": defaults | json.loads(text),
        "queue": place.queue,
        "priority": -place.rank,
        "key": place.key or None,
        "unique_key": place.unique_key,
        "timeout": place.timeout,
        "fail_fast": bool(place.fail_fast),
        "cancelled": False,
    }
    times = {"delay": place.delay, "run_at": moment(place.run_at), "expires_in": place.expires_in}
    if place.max_delay is not None:  # It may have brought the start forward.
        times |= {"delay": None, "run_at": None}
    wanted |= {name: value for name, value in times.items() if value is not None}
    found = {x: getattr(job, x) for x in ("task", "queue", "priority", "key", "unique_key")}
    found |= {"arguments": defaults | job.arguments, "cancelled": job.state is State.CANCELLED}
    found |= {"headers": job.headers, "tags": job.tags, "depends_on": set(job.depends_on)}
    found |= await client._link.read(_stored_options, job.id, place)
    if place.headers:  # The client may have added others.
        wanted["headers"] = found["headers"] | json.loads(place.headers)
    if place.tags:  # It may have inherited others.
        wanted["tags"] = list(dict.fromkeys([*job.tags, *json.loads(place.tags)]))
    if costs := read_costs(place.costs):  # It may have costs under other limits.
        found["cost"] = {name: found["cost"].get(name, 1) for name in costs}
        wanted["cost"] = costs
    if call._depends_on:
        wanted["depends_on"] = await _resolve(client, call._depends_on, found["depends_on"])
    return [f"{x} is {found[x]!r}, not {wanted[x]!r}" for x in wanted if found[x] != wanted[x]]


async def _resolve(
    client: Methods, dependencies: Sequence[int | Call[Any]], stored: set[int]
) -> set[int | Call[Any]]:
    """The dependencies, with each call replaced by a stored one that matches it, if any does."""
    resolved: set[int | Call[Any]] = {each for each in dependencies if isinstance(each, int)}
    for call in dict.fromkeys(each for each in dependencies if isinstance(each, Call)):
        for job_id in sorted(stored - resolved):
            if not await _differences(client, await client.job(job_id).info(), call):
                resolved.add(job_id)
                break
        else:
            resolved.add(call)
    return resolved


def _defaults(task: AnyTask, codec: Codec) -> dict[str, Any]:
    """The defaults of the task's parameters, as they would be stored if a call spelt them out."""
    defaults: dict[str, Any] = {}
    for name, parameter in inspect.signature(task.function).parameters.items():
        if parameter.default is not parameter.empty:
            with contextlib.suppress(PayloadError):  # Then no call can spell it out.
                defaults |= json.loads(task.parameters.write({name: parameter.default}, codec))
    return defaults


def _stored_options(tx: Transaction, job_id: int, asked: Placement) -> Operation[dict[str, Any]]:
    [(timeout, fail_fast, created, start, expiry, costs)] = yield _OPTIONS, {"id": job_id}
    # A replacement restarts these spans, at a moment that is not stored.
    latest = tx.now if asked.replace else created

    def span(end: float, seconds: float | None) -> float:
        if seconds is not None and created + seconds <= end <= latest + seconds:
            return seconds
        return round(float(end - created), 6)

    return {
        "timeout": timeout,
        "fail_fast": bool(fail_fast),
        "delay": span(start, asked.delay),
        "run_at": moment(start),
        "expires_in": expiry and span(expiry, asked.expires_in),
        "cost": read_costs(costs),
    }
