"""The tasks of a scenario: synthetic ones, and the user's own."""

import asyncio
import hashlib
import struct
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, cast

import trio

import actors
from actors.load import settings
from actors.load.scenario import Scenario, TaskSpec
from actors.load.workflow import run_workflow
from actors.ops.discovery import find_tasks

AnyTask = actors.Task[..., Any, Any]
Row = tuple[int, float, str]  # The arguments of any synthetic job: a seed, an origin, a payload.


class SyntheticFailure(Exception):
    """The failure that a scenario asked for."""


class Workload:
    """`tasks` goes by the scenario's names. `served` adds the rest of the user's modules."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self.specs = scenario.tasks
        self._own_calls: dict[str, actors.Call[Any]] = {}
        self.tasks: dict[str, AnyTask] = {}
        neighbours: list[AnyTask] = []
        for name, spec in scenario.tasks.items():
            if spec.use is None:
                self.tasks[name] = self._synthetic(name, spec)
                continue
            task = self.tasks[name] = scenario.resolve(f"tasks.{name}.use", spec.use)
            if not isinstance(task, actors.Task):
                settings.refuse(f"tasks.{name}.use", spec.use, "it is not an @actors.task")
            try:
                self._own_calls[name] = task.bind_json(spec.arguments)
            except (actors.PayloadError, TypeError) as error:
                raise actors.ConfigError(f"tasks.{name}.arguments: {error}") from None
            module = sys.modules[spec.use.partition(":")[0]]
            neighbours += find_tasks(module).values()
        self.served = list(dict.fromkeys([*self.tasks.values(), *neighbours]))

    def __reduce__(self) -> tuple[Any, ...]:
        """A handler in a child process gets a copy."""
        return Workload, (self._scenario,)

    def call(self, name: str, seed: int, origin: float, key: str | None) -> actors.Call[Any]:
        """`seed` decides how each attempt goes. `origin` is when the run began."""
        call = self._own_calls.get(name)
        if call is None:
            task, spec = self.tasks[name], self.specs[name]
            row = seed, origin, "x" * spec.payload_bytes
            call = task.bind(row) if spec.batch else task.bind(*row)
        return call.options(key=key) if key else call

    def children(
        self, spec: TaskSpec, seed: int, origin: float, key: str | None
    ) -> list[actors.Call[Any]]:
        if not (children := spec.offspring):
            return []
        seeds = (hash((seed, n)) % 2**48 for n in range(children.count))
        return [self.call(children.task, each, origin, key) for each in seeds]

    def _synthetic(self, name: str, spec: TaskSpec) -> AnyTask:
        place = spec.policy.get("runs_in", "thread" if spec.thread else "trio")
        limits = [self._scenario.limits[each] for each in spec.limits]
        options: dict[str, Any] = {"name": name, "limits": limits, **spec.policy}
        if spec.batch:
            declare = actors.batch_task(**asdict(spec.batch), **options)
            return cast(AnyTask, declare(_BATCH_HANDLERS[place]))
        if spec.children:
            options |= {"finalize": _finalize, "abort": _abort}
        handler = _as_workflow if spec.workflow else _HANDLERS[place]
        return cast(AnyTask, actors.task(handler, **options))


class _Plan:
    """How the present attempt at a synthetic job goes. The workload is in its worker's state."""

    def __init__(self, seed: int, origin: float, in_batch: actors.BatchedJob | None = None) -> None:
        self._job = job = actors.current_job()
        self._workload = job.state(Workload)
        self._seed, self._origin = seed, origin
        self.spec = self._workload.specs[job.task]
        quantile, self._luck = _draw(seed, (in_batch or job).attempt)
        self.run_time = self.spec.run_time.at(quantile)

    def children(self) -> list[actors.Call[Any]]:
        return self._workload.children(self.spec, self._seed, self._origin, self._job.key)

    def error(self) -> Exception | None:
        spec = self.spec
        down = spec.failing and (
            0 <= time.monotonic() - self._origin - spec.failing.start < spec.failing.duration
        )
        if not down and self._luck >= spec.failure_rate:
            return None
        wait = spec.retry_after
        return SyntheticFailure() if wait is None else actors.RetryAfter(wait)

    def conclude(self) -> None:
        """Fail, or else spawn the children."""
        if error := self.error():
            raise error
        if children := self.spec.children:
            self._job.spawn_children(self.children(), optional=children.optional)


def _plans(rows: list[Row]) -> list[_Plan]:
    """The call takes as long as its first job would, and each row has its own luck."""
    jobs = actors.current_job().batch
    return [_Plan(seed, origin, job) for (seed, origin, _), job in zip(rows, jobs, strict=True)]


# The handlers are at the top level, where a child process can import them.


async def _in_trio(seed: int, origin: float, payload: str) -> None:
    plan = _Plan(seed, origin)
    if plan.run_time:
        await trio.sleep(plan.run_time)
    plan.conclude()


async def _in_asyncio(seed: int, origin: float, payload: str) -> None:
    plan = _Plan(seed, origin)
    await asyncio.sleep(plan.run_time)
    plan.conclude()


def _blocking(seed: int, origin: float, payload: str) -> None:
    plan = _Plan(seed, origin)
    time.sleep(plan.run_time)
    trio.from_thread.check_cancelled()
    plan.conclude()


def _as_workflow(seed: int, origin: float, payload: str) -> None:
    plan = _Plan(seed, origin)
    assert plan.spec.workflow
    run_workflow(plan.spec.workflow, plan.run_time, plan.children(), plan.conclude)


async def _batch_in_trio(rows: list[Row]) -> list[Exception | None]:
    plans = _plans(rows)
    await trio.sleep(plans[0].run_time)
    return [plan.error() for plan in plans]


async def _batch_in_asyncio(rows: list[Row]) -> list[Exception | None]:
    plans = _plans(rows)
    await asyncio.sleep(plans[0].run_time)
    return [plan.error() for plan in plans]


def _blocking_batch(rows: list[Row]) -> list[Exception | None]:
    plans = _plans(rows)
    time.sleep(plans[0].run_time)
    trio.from_thread.check_cancelled()
    return [plan.error() for plan in plans]


_HANDLERS: dict[str, Callable[..., Any]] = {
    "trio": _in_trio,
    "asyncio": _in_asyncio,
    "thread": _blocking,
    "process": _blocking,
}
_BATCH_HANDLERS: dict[str, Callable[..., Any]] = {
    "trio": _batch_in_trio,
    "asyncio": _batch_in_asyncio,
    "thread": _blocking_batch,
    "process": _blocking_batch,
}


def _draw(seed: int, attempt: int) -> tuple[float, float]:
    """Two numbers strictly between 0 and 1. Seeding a `Random` would cost more than the job."""
    digest = hashlib.blake2b(struct.pack("<qq", seed, attempt), digest_size=8).digest()
    first, second = struct.unpack("<II", digest)
    return (first + 0.5) / 2**32, (second + 0.5) / 2**32


async def _finalize(value: None, children: actors.Children[None]) -> None:
    """The record shows when this ran, which is all that it is for."""


async def _abort(value: None) -> None:
    """As `_finalize`."""
