"""The tasks of a scenario: synthetic ones, and the user's own."""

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
        self._specs = scenario.tasks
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

    def call(self, name: str, seed: int, origin: float, key: str | None) -> actors.Call[Any]:
        """`seed` decides how each attempt goes. `origin` is when the run began."""
        call = self._own_calls.get(name)
        if call is None:
            call = self.tasks[name].bind(seed, origin, "x" * self._specs[name].payload_bytes)
        return call.options(key=key) if key else call

    def _children(
        self, spec: TaskSpec, seed: int, origin: float, key: str | None
    ) -> list[actors.Call[Any]]:
        if not (children := spec.offspring):
            return []
        seeds = (hash((seed, n)) % 2**48 for n in range(children.count))
        return [self.call(children.task, each, origin, key) for each in seeds]

    def _synthetic(self, name: str, spec: TaskSpec) -> AnyTask:
        def conclude(job: actors.JobContext, seed: int, origin: float, luck: float) -> None:
            down = spec.failing and (
                0 <= time.monotonic() - origin - spec.failing.start < spec.failing.duration
            )
            if down or luck < spec.failure_rate:
                if spec.retry_after is not None:
                    raise actors.RetryAfter(spec.retry_after)
                raise SyntheticFailure
            if spec.children:
                calls = self._children(spec, seed, origin, job.key)
                job.spawn_children(calls, optional=spec.children.optional)

        async def in_trio(seed: int, origin: float, payload: str) -> None:
            job = actors.current_job()
            quantile, luck = _draw(seed, job.attempt)
            if spec.run_time.mean:
                await trio.sleep(spec.run_time.at(quantile))
            conclude(job, seed, origin, luck)

        def in_thread(seed: int, origin: float, payload: str) -> None:
            job = actors.current_job()
            quantile, luck = _draw(seed, job.attempt)
            time.sleep(spec.run_time.at(quantile))
            trio.from_thread.check_cancelled()
            conclude(job, seed, origin, luck)

        def as_workflow(seed: int, origin: float, payload: str) -> None:
            assert spec.workflow
            job = actors.current_job()
            quantile, luck = _draw(seed, job.attempt)
            run_time, calls = (
                spec.run_time.at(quantile),
                self._children(spec, seed, origin, job.key),
            )
            run_workflow(spec.workflow, run_time, calls, lambda: conclude(job, seed, origin, luck))

        plain = in_thread if spec.thread else in_trio
        handler: Callable[..., Any] = as_workflow if spec.workflow else plain
        steps: dict[str, Any] = {"finalize": _finalize, "abort": _abort} if spec.children else {}
        task: AnyTask = actors.task(handler, name=name, **spec.policy, **steps)
        return task


def _draw(seed: int, attempt: int) -> tuple[float, float]:
    """Two numbers strictly between 0 and 1. Seeding a `Random` would cost more than the job."""
    digest = hashlib.blake2b(struct.pack("<qq", seed, attempt), digest_size=8).digest()
    first, second = struct.unpack("<II", digest)
    return (first + 0.5) / 2**32, (second + 0.5) / 2**32


async def _finalize(value: None, children: actors.Children[None]) -> None:
    """The record shows when this ran, which is all that it is for."""


async def _abort(value: None) -> None:
    """As `_finalize`."""
