"""From a file to a scenario, checking that its tables agree with each other."""

import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

import actors
from actors import ConfigError
from actors.load import settings
from actors.load.scenario import Scenario
from actors.load.settings import one_of
from actors.load.workload import Workload


def read_scenario(path: str | os.PathLike[str]) -> Scenario:
    """Raises `ConfigError`, naming the file and the key. Imports the modules that it names."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: save it as UTF-8, which TOML requires ({error})") from None
    return parse_scenario(text, path)


def parse_scenario(text: str, path: str | os.PathLike[str] = "scenario.toml") -> Scenario:
    """As `read_scenario`, for text that stands for the file at `path`."""
    try:
        try:
            document = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            # Quoting the line shows up what an editor hides, such as a no-break space.
            line = re.search(r"\(at line (\d+), column \d+\)$", str(error))
            quoted = ": " + text.split("\n")[int(line[1]) - 1].strip(" \r")[:100] if line else ""
            raise ConfigError(f"not valid TOML: {error}{quoted}") from None
        given = settings.read_table("", document, settings.checks_of(Scenario))
        implied = {"name": Path(path).stem, "directory": Path(path).absolute().parent}
        scenario: Scenario = settings.build("", Scenario, implied | given)
        _check_references(scenario)
    except ConfigError as error:
        raise ConfigError(actors.printable(f"{path}: {error}")) from None
    return scenario


def _check_references(scenario: Scenario) -> None:
    if not scenario.tasks:
        raise ConfigError("tasks is empty; add a table such as [tasks.mail]")
    synthetic = [name for name, spec in scenario.tasks.items() if not spec.use]
    for name, spec in scenario.tasks.items():
        if children := spec.offspring:
            key = f"tasks.{name}.{spec.offspring_key}.task"
            one_of(synthetic)(key, children.task)
            if scenario.tasks[children.task].signals:
                settings.refuse(key, children.task, "it awaits signals, which no child is sent")
        for limit in spec.limits:
            if not scenario.limits:
                settings.refuse(f"tasks.{name}.limits", limit, f"add a table [limits.{limit}]")
            one_of(scenario.limits)(f"tasks.{name}.limits", limit)
    workload = Workload(scenario)
    for name, spec in scenario.tasks.items():
        _check_costs(f"tasks.{name}.cost", spec.cost, workload.tasks[name].policy)
    queues = sorted({task.policy.queue for task in workload.served})
    for name in scenario.queues:
        one_of(queues)("a name in queues", name)
    for n, group in enumerate(scenario.workers):
        for queue in group.queues or ():
            one_of(queues)(f"workers[{n}].queues", queue)
        if group.state and not callable(scenario.resolve(f"workers[{n}].state", group.state)):
            settings.refuse(f"workers[{n}].state", group.state, "name a function")
    for n, fault in enumerate(scenario.faults):
        settings.whole(1, len(scenario.slots))(f"faults[{n}].worker", fault.worker or 1)
    for n, expect in enumerate(scenario.expect):
        if expect.task:
            one_of(scenario.tasks)(f"expect[{n}].task", expect.task)
    for n, producer in enumerate(scenario.producers):
        for name in producer.tasks:
            one_of(scenario.tasks)(f"producers[{n}].tasks", name)
            keyed = bool(producer.key or scenario.tasks[name].keys)
            for member in _family(scenario, name):
                _check_runnable(scenario, member, workload.tasks[member].policy, keyed)


def _check_costs(key: str, costs: dict[str, tuple[int, int]], policy: actors.TaskPolicy) -> None:
    limits = {limit.name: limit for limit in policy.limits}
    for name, (_, most) in costs.items():
        if not limits:
            raise ConfigError(f"{key} needs the task to have limits, as in limits = [{name!r}]")
        limit = limits[one_of(limits)(f"a name in {key}", name)]
        room = min(limit.max_concurrent or most, limit.rate.most_in_window if limit.rate else most)
        if most > room:
            settings.refuse(f"{key}.{name}", most, f"the limit admits at most {room:,} at once")


def _family(scenario: Scenario, name: str) -> Iterator[str]:
    """A task, its children's task, and so on down."""
    seen = {name}
    yield name
    while children := scenario.tasks[name].offspring:
        if children.task in seen:
            key = f"tasks.{name}.{scenario.tasks[name].offspring_key}"
            raise ConfigError(f"{key} makes {children.task!r} its own descendant")
        name = children.task
        seen.add(name)
        yield name


def _check_runnable(scenario: Scenario, name: str, policy: actors.TaskPolicy, keyed: bool) -> None:
    per_key = policy.shared().per_key or any(limit.per_key for limit in policy.limits)
    if not keyed and (per_key or policy.ordered):
        why = "is ordered by key" if policy.ordered else "has limits per key"
        raise ConfigError(
            f"tasks.{name} {why}, so give its producer a key, or set keys on the "
            "task that the producer enqueues"
        )
    if not any(not group.queues or policy.queue in group.queues for group in scenario.workers):
        raise ConfigError(f"tasks.{name}: no worker serves its queue, {policy.queue!r}")
