"""What a scenario file may say. Each table is a dataclass, and each key a field."""

import importlib
import math
import os
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import NormalDist
from typing import Any, Self

import actors
from actors import ConfigError
from actors.load import settings
from actors.load.settings import (
    flag,
    interval,
    named,
    number,
    one_of,
    refuse,
    seconds,
    setting,
    several,
    share,
    table_of,
    text,
    unchecked,
    whole,
)

_NORMAL = NormalDist()
_MAX_JOBS = 10**8
_MAX_COST = 10**15
_count = whole(1, _MAX_JOBS)


@dataclass(frozen=True)
class RunTime:
    distribution: str = setting(one_of(["fixed", "uniform", "exponential", "lognormal"]))
    mean: float = setting(seconds)
    sigma: float = setting(number(0, 5), 1.0)

    def at(self, quantile: float) -> float:
        match self.distribution:
            case "uniform":
                return 2 * self.mean * quantile
            case "exponential":
                return -self.mean * math.log(1 - quantile)
            case "lognormal":
                return self.mean * math.exp(
                    self.sigma * (_NORMAL.inv_cdf(quantile) - self.sigma / 2)
                )
        return self.mean


def _run_time(key: str, value: object) -> object:
    if isinstance(value, dict):
        return table_of(RunTime)(key, value)
    return RunTime("fixed", seconds(key, value))


def _rate(key: str, value: object) -> object:
    if isinstance(value, dict):
        given = settings.read_table(key, value, {"rate": _rate, "burst": whole(0, _MAX_JOBS)})
        if "rate" not in given:
            refuse(key, value, 'write { rate = "100/s", burst = 20 }')
        return replace(given["rate"], burst=given.get("burst", 0))
    return settings.build(key, actors.Rate, {"text": value})


def _per_second(key: str, value: object) -> object:
    if isinstance(value, str):
        rate = settings.build(key, actors.Rate, {"text": value})
        value = rate.count / rate.period
    return number(0, 1e6, "jobs per second")(key, value)


def _options(kind: Any, *names: str) -> settings.Check:
    """A table for one of the package's own classes, which checks the values itself."""
    return table_of(kind, dict.fromkeys(names, unchecked))


def _runs_in(key: str, value: object) -> object:
    if value in ("trio", "thread"):
        refuse(key, value, "leave it out for trio, and write thread = true for a thread")
    return one_of(["asyncio", "process"])(key, value)


def _limits(key: str, value: object) -> object:
    """Each table is an `actors.Limit` with the table's name."""
    checks = {"rate": _rate, "max_concurrent": whole(1, _MAX_COST), "per_key": flag}
    tables = named(lambda key, table: settings.read_table(key, table, checks))(key, value)
    return {name: actors.Limit(name, **given) for name, given in tables.items()}


def _cost(key: str, value: object) -> tuple[int, int]:
    """The least and the most."""
    bounds = several(whole(0, _MAX_COST))(key, value)
    if len(bounds) > 2 or bounds[0] > bounds[-1]:
        refuse(key, value, "give a whole number, or the least and the most, as in [100, 500]")
    return bounds[0], bounds[-1]


_cap = whole(0, _MAX_JOBS)
_POLICY = {
    "queue": text,
    "priority": whole(-(10**9), 10**9),
    "timeout": interval,
    "retry": _options(actors.Retry, "attempts", "base", "cap", "retry_after_cap"),
    "breaker": _options(actors.Breaker, "failures", "window", "cooldown", "probes", "per_key"),
    "fail_fast": flag,
    "ordered": one_of(["strict", "skip_dead"]),
    "preemptible": flag,
    "runs_in": _runs_in,
    **dict.fromkeys(["max_concurrent", "max_concurrent_per_key", "max_in_flight"], _cap),
    **dict.fromkeys(["rate_limit", "rate_limit_per_key"], _rate),
    **dict.fromkeys(["retry_budget", "retry_budget_per_key"], _rate),
}
_QUEUE = {
    "rate_limit": _rate,
    "max_concurrent": _cap,
    "order": one_of(["fifo", "lifo"]),
    "weight": whole(1, 10**6),
    "ageing": interval,
}


@dataclass(frozen=True)
class Window:
    start: float = setting(seconds)
    duration: float = setting(interval)


@dataclass(frozen=True)
class Children:
    task: str = setting(text)
    count: int = setting(whole(1, 10**6))
    optional: bool = setting(flag, False)


@dataclass(frozen=True)
class Calls:
    task: str = setting(text)
    count: int = setting(whole(1, 10**4))


@dataclass(frozen=True)
class Batch:
    size: int = setting(whole(1, 10**4), 100)
    max_wait: float = setting(seconds, 1.0)


@dataclass(frozen=True)
class Workflow:
    steps: int = setting(whole(0, 1000), 0)
    signals: int = setting(whole(0, 1000), 0)
    signal_within: float = setting(seconds, 1.0)
    receive_timeout: float | None = setting(seconds, None)
    sleep: float = setting(seconds, 0.0)
    calls: Calls | None = setting(table_of(Calls), None)
    pays: bool = setting(flag, False)

    def __post_init__(self) -> None:
        if self.pays and self.calls:
            raise ConfigError("pays cannot go with calls: complete_on() allows no children")


@dataclass(frozen=True)
class TaskSpec:
    # How its jobs are enqueued.
    keys: int = setting(whole(0, 10**6), 0)
    delay: float = setting(seconds, 0.0)
    chain: int = setting(whole(1, 1000), 1)
    cancel_rate: float = setting(share, 0.0)
    cancel_within: float = setting(seconds, 1.0)
    cost: dict[str, tuple[int, int]] = setting(named(_cost), {})
    # The user's own task.
    use: str | None = setting(text, None)
    arguments: dict[str, Any] = setting(settings.mapping, {})
    # A synthetic one.
    run_time: RunTime = setting(_run_time, RunTime("fixed", 0.0))
    thread: bool = setting(flag, False)
    failure_rate: float = setting(share, 0.0)
    failing: Window | None = setting(table_of(Window), None)
    retry_after: float | None = setting(seconds, None)
    payload_bytes: int = setting(whole(0, actors.MAX_PAYLOAD_BYTES - 1000), 0)
    children: Children | None = setting(table_of(Children), None)
    workflow: Workflow | None = setting(table_of(Workflow), None)
    batch: Batch | None = setting(table_of(Batch), None)
    limits: tuple[str, ...] = setting(several(text), ())
    policy: dict[str, Any] = field(default_factory=dict)

    @property
    def offspring(self) -> Children | Calls | None:
        """The children that it spawns or calls."""
        return self.workflow.calls if self.workflow else self.children

    @property
    def offspring_key(self) -> str:
        return "workflow.calls" if self.workflow else "children"

    @property
    def signals(self) -> int:
        return self.workflow.signals if self.workflow else 0

    @property
    def pays(self) -> bool:
        return bool(self.workflow and self.workflow.pays)


def _task(key: str, value: object) -> TaskSpec:
    given = settings.read_table(key, value, settings.checks_of(TaskSpec) | _POLICY)
    own = {"use", "arguments", "keys", "delay", "chain", "cancel_rate", "cancel_within", "cost"}
    if "use" in given and (extra := [name for name in given if name not in own]):
        raise ConfigError(f"{key}.{extra[0]} cannot go with use: your task's own code decides that")
    if "arguments" in given and "use" not in given:
        raise ConfigError(f'{key}.arguments needs use = "module:task"')
    if "workflow" in given and "children" in given:
        raise ConfigError(f"{key}.children cannot go with workflow; write workflow.calls")
    if "workflow" in given and given.get("thread") is False:
        raise ConfigError(f"{key}.thread cannot be false: a synthetic workflow runs in a thread")
    if "runs_in" in given and (other := given.keys() & {"thread", "workflow"}):
        raise ConfigError(f"{key}.runs_in cannot go with {min(other)}, which runs it in a thread")
    if "batch" in given and (other := given.keys() & {"children", "workflow", "ordered"}):
        raise ConfigError(f"{key}.batch cannot go with {min(other)}, which needs a job by itself")
    policy = {name: given.pop(name) for name in _POLICY if name in given}
    return TaskSpec(**given, policy=policy)


def _mix(key: str, value: object) -> object:
    if isinstance(value, dict) and value:
        return named(number(1e-9, 1e9, "a weight"))(key, value)
    return dict.fromkeys(several(text)(key, value), 1.0)


@dataclass(frozen=True)
class Producer:
    tasks: dict[str, float] = setting(_mix)
    count: int | None = setting(_count, None)
    every: float | None = setting(interval, None)
    rate: float | None = setting(_per_second, None)
    ramp_to: float | None = setting(_per_second, None)
    start: float = setting(seconds, 0.0)
    duration: float = setting(interval, 0.0)
    key: str | None = setting(text, None)

    def __post_init__(self) -> None:
        if (self.count is None) == (self.rate is None):
            raise ConfigError("give either count or rate")
        if self.ramp_to is not None and self.rate is None:
            raise ConfigError("ramp_to goes with rate, not with count")
        if self.every and self.count is None:
            raise ConfigError("every goes with count, not with rate")
        if bool(self.duration) != (self.rate is not None or bool(self.every)):
            raise ConfigError("duration goes with rate or every, and both need it")
        if not (self.count or self.rate or self.ramp_to):
            raise ConfigError("a rate of 0 needs a ramp_to above it")


@dataclass(frozen=True)
class Workers:
    count: int = setting(whole(1, 256), 1)
    concurrency: int = setting(whole(1, 10**6), 100)
    processes: int | None = setting(whole(1, 256), None)
    lease: float = setting(number(0.1, 1e6, "seconds as a number"), 15.0)
    grace: float = setting(seconds, 30.0)
    channel_capacity: int | None = setting(whole(1, 10**6), None)
    finalize_batch: int | None = setting(whole(1, 10**6), None)
    queues: tuple[str, ...] | None = setting(several(text), None)
    state: str | None = setting(text, None)


@dataclass(frozen=True)
class Fault:
    kind: str = setting(one_of(["kill", "stop", "term", "outage", "snapshot"]))
    at: tuple[float, ...] = setting(several(seconds), ())
    every: float | None = setting(number(0.05, 1e6, "seconds as a number"), None)
    until: float = setting(seconds, math.inf)
    duration: float = setting(seconds, 0.0)
    worker: int | None = setting(whole(1, 10**6), None)

    def __post_init__(self) -> None:
        if bool(self.at) == bool(self.every):
            raise ConfigError("give either at or every")
        if self.at and self.until != math.inf:
            raise ConfigError("until goes with every, not with at")
        if self.kind in ("stop", "outage", "snapshot") and not self.duration:
            raise ConfigError(f"a fault of kind {self.kind!r} needs a duration")
        if self.kind == "outage" and self.worker:
            raise ConfigError("an outage strikes every worker, so it takes no worker")
        if self.kind == "snapshot" and self.worker:
            raise ConfigError("a snapshot is held in the database, so it takes no worker")


_BYTES_PER_UNIT = {"kbit": 125, "Mbit": 125e3, "Gbit": 125e6, "kB": 1e3, "MB": 1e6, "GB": 1e9}


def _bandwidth(key: str, value: object) -> float:
    """Bytes per second. The unit is required, since bits and bytes are so easily confused."""
    parts = (
        re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(\w+)/s", value) if isinstance(value, str) else None
    )
    if not parts or parts[2] not in _BYTES_PER_UNIT:
        units = ", ".join(f"{unit}/s" for unit in _BYTES_PER_UNIT)
        refuse(key, value, f'write it as "100 Mbit/s", in one of {units}')
    bandwidth = float(parts[1]) * _BYTES_PER_UNIT[parts[2]]
    if not 1e3 <= bandwidth <= 1e12:
        refuse(key, value, 'give from "1 kB/s" to "1000 GB/s", or leave it out for no limit')
    return bandwidth


@dataclass(frozen=True)
class Network:
    """What lies between the run and PostgreSQL. `bandwidth` is bytes per second, each way."""

    round_trip: float = setting(number(0, 1, "seconds (0.002 is 2 ms)"), 0.0)
    bandwidth: float | None = setting(_bandwidth, None)

    def __post_init__(self) -> None:
        if not (self.round_trip or self.bandwidth):
            raise ConfigError("give a round_trip above 0, a bandwidth, or both")


def _percentiles(key: str, value: object) -> object:
    return settings.read_table(key, value, dict.fromkeys(["p50", "p95", "p99", "max"], seconds))


@dataclass(frozen=True)
class Expect:
    task: str | None = setting(text, None)
    key: str | None = setting(text, None)
    min_throughput: float | None = setting(_per_second, None)
    max_dead: int | None = setting(_cap, None)
    wait: dict[str, float] = setting(_percentiles, {})
    end_to_end: dict[str, float] = setting(_percentiles, {})
    max_recovery: float | None = setting(seconds, None)
    max_memory_mb: float | None = setting(number(0, 1e9), None)

    def __post_init__(self) -> None:
        if (self.task or self.key) and (self.max_recovery, self.max_memory_mb) != (None, None):
            raise ConfigError("max_recovery and max_memory_mb cannot go with task or key")


@dataclass(frozen=True)
class Scenario:
    """A load test. `directory` is where the user's own modules are looked for first."""

    name: str = setting(text)
    tasks: dict[str, TaskSpec] = setting(named(_task))
    producers: tuple[Producer, ...] = setting(several(table_of(Producer)))
    workers: tuple[Workers, ...] = setting(several(table_of(Workers)), (Workers(),))
    queues: dict[str, actors.QueuePolicy] = setting(named(table_of(actors.QueuePolicy, _QUEUE)), {})
    faults: tuple[Fault, ...] = setting(several(table_of(Fault)), ())
    expect: tuple[Expect, ...] = setting(several(table_of(Expect)), ())
    seed: int = setting(whole(0, 2**63 - 1), 0)
    drain_timeout: float = setting(interval, 120.0)
    slack: float = setting(seconds, 0.5)
    directory: Path = Path()
    network: Network | None = setting(table_of(Network), None)
    limits: dict[str, actors.Limit] = setting(_limits, {})

    @property
    def slots(self) -> list[Workers]:
        """The options of each worker process. Worker 1 is the first."""
        return [group for group in self.workers for _ in range(group.count)]

    @property
    def duration(self) -> float:
        """When the last job arrives, at the latest."""
        return max(each.start + each.duration for each in self.producers)

    def scaled(self, factor: float) -> Self:
        """The same rates for `factor` times as long. Counts of one-off bursts scale too."""
        factor = number(0.001, 1000)("scale", factor)

        def producer(old: Producer) -> Producer:
            count = math.ceil(old.count * factor) if old.count and not old.every else old.count
            return replace(
                old, count=count, start=old.start * factor, duration=old.duration * factor
            )

        def fault(old: Fault) -> Fault:
            return replace(old, at=tuple(at * factor for at in old.at), until=old.until * factor)

        def task(old: TaskSpec) -> TaskSpec:
            was = old.failing
            return replace(old, failing=was and Window(was.start * factor, was.duration * factor))

        return replace(
            self,
            producers=tuple(map(producer, self.producers)),
            faults=tuple(map(fault, self.faults)),
            tasks={name: task(spec) for name, spec in self.tasks.items()},
        )

    def resolve(self, key: str, reference: str) -> Any:
        """The object that "module:name" stands for."""
        module_name, _, name = reference.partition(":")
        if not module_name or not name:
            refuse(key, reference, 'write "module:name"')
        places = (str(self.directory), os.getcwd())
        sys.path[:0] = [place for place in places if place not in sys.path]
        try:
            module = importlib.import_module(module_name)
        except (Exception, SystemExit) as error:
            refuse(key, reference, f"importing it raised {type(error).__name__}: {error}")
        if not hasattr(module, name):
            public = [each for each in vars(module) if not each.startswith("_")]
            refuse(key, reference, f"the module has no {name!r}; {settings.nearest(name, public)}")
        return getattr(module, name)
