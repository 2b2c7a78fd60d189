"""The tasks of a scenario: synthetic ones, and the user's own."""

import asyncio
import hashlib
import struct
import sys
import time
from collections.abc import Callable
from typing import Any

import trio

import actors
from actors.load import settings
from actors.load.scenario import Scenario, TaskSpec
from actors.load.workflow import run_workflow
from actors.support.discovery import find_tasks

AnyTask = actors.Task[..., Any, Any]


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
            call = self.tasks[name].bind(seed, origin, "x" * self.specs[name].payload_bytes)
        return call.options(key=key) if key else call

    def children(
        self, spec: TaskSpec, seed: int, origin: float, key: str | None
    ) -> list[actors.Call[Any]]:
        if not (children := spec.offspring):
            return []
        seeds = (hash((seed, n)) % 2**48 for n in range(children.count))
        return [self.call(children.task, each, origin, key) for each in seeds]

    def _synthetic(self, name: str, spec: TaskSpec) -> AnyTask:
        runs_in = spec.policy.get("runs_in")
        handler: Callable[..., Any] = _in_asyncio if runs_in == "asyncio" else _in_trio
        if spec.workflow:
            handler = _as_workflow
        elif spec.thread or runs_in == "process":
            handler = _blocking
        steps: dict[str, Any] = {"finalize": _finalize, "abort": _abort} if spec.children else {}
        limits = [self._scenario.limits[each] for each in spec.limits]
        task: AnyTask = actors.task(handler, name=name, limits=limits, **spec.policy, **steps)
        return task


class _Plan:
    """How the present attempt at a synthetic job goes. The workload is in its worker's state."""

    def __init__(self, seed: int, origin: float) -> None:
        self._job = job = actors.current_job()
        self._workload = job.state(Workload)
        self._seed, self._origin = seed, origin
        self.spec = self._workload.specs[job.task]
        quantile, self._luck = _draw(seed, job.attempt)
        self.run_time = self.spec.run_time.at(quantile)

    def children(self) -> list[actors.Call[Any]]:
        return self._workload.children(self.spec, self._seed, self._origin, self._job.key)

    def conclude(self) -> None:
        """Fail, or else spawn the children."""
        spec = self.spec
        down = spec.failing and (
            0 <= time.monotonic() - self._origin - spec.failing.start < spec.failing.duration
        )
        if down or self._luck < spec.failure_rate:
            if spec.retry_after is not None:
                raise actors.RetryAfter(spec.retry_after)
            raise SyntheticFailure
        if spec.children:
            self._job.spawn_children(self.children(), optional=spec.children.optional)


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


def _draw(seed: int, attempt: int) -> tuple[float, float]:
    """Two numbers strictly between 0 and 1. Seeding a `Random` would cost more than the job."""
    digest = hashlib.blake2b(struct.pack("<qq", seed, attempt), digest_size=8).digest()
    first, second = struct.unpack("<II", digest)
    return (first + 0.5) / 2**32, (second + 0.5) / 2**32


async def _finalize(value: None, children: actors.Children[None]) -> None:
    """The record shows when this ran, which is all that it is for."""


async def _abort(value: None) -> None:
    """As `_finalize`."""
