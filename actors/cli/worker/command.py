"""`actors worker`."""

import functools
import importlib
import io
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from types import ModuleType
from typing import Any

import click
import trio

import actors
from actors.cli.exits import Failure
from actors.cli.modules import AnyTask, import_target, tasks_in
from actors.cli.options import (
    Database,
    Project,
    current_project,
    duration,
    given,
    name,
    positive_duration,
    whole,
    with_database,
)
from actors.cli.probes.address import Address, address
from actors.cli.worker.logs import LEVELS, WorkerLog, log
from actors.cli.worker.orphans import adopts_orphans
from actors.cli.worker.stopping import HURRIED_TIMEOUT, StoppedEarly, Stopper
from actors.cli.worker.supervisor import Supervisor
from actors.model import overrides
from actors.ops.discovery import distinct
from actors.ops.tracebacks import located, sole
from actors.spelling import suggest
from actors.store.drivers.forking import plain_children

Opener = Callable[[], AbstractAsyncContextManager[actors.Worker]]

_UPGRADE_SECONDS = 1.0
_RECYCLE_FLAGS = {"jobs": "max_jobs", "memory": "max_memory"}

_count = functools.partial(click.option, type=whole(1), metavar="N")
_time = functools.partial(click.option, type=duration, metavar="DURATION")


def _one_queue(text: str) -> str:
    # A worker on a queue that nobody uses looks healthy.
    if "," in text:
        raise click.BadParameter("repeat the flag for several queues: --queue a --queue b")
    return name(text)


def _size(text: str) -> str:
    try:
        actors.Recycle(memory=text)
    except actors.ConfigError as error:
        raise click.BadParameter(str(error)) from None
    return text


@click.command()
@click.argument("targets", metavar="MODULE... | MODULE:NAME", nargs=-1)
@with_database
@_count("--processes", help="Run this many workers, and restart any that dies.")
@_count("--job-processes", help='Children for runs_in="process".  [default: one per core]')
@_count(
    "--concurrency",
    help="The most jobs that each worker runs at once.  [default: 100; with Django, 20]",
)
@click.option(
    "--queue", multiple=True, type=_one_queue, metavar="NAME", help="Serve only this; repeatable."
)
@_time(
    "--lease",
    type=positive_duration,
    help="A worker silent for this long loses its jobs.  [default: 15s]",
)
@_time("--grace", help="How long running jobs get to end after a signal.  [default: 30s]")
@_time("--stop-timeout", help="Exit this long after a signal, regardless.  [default: grace+lease]")
@_count("--max-jobs", help="Replace a process once it has run this many jobs.")
@click.option(
    "--max-memory", type=_size, metavar="SIZE", help="Replace a process that uses more, as 1GB."
)
@click.option("--reload", is_flag=True, help="For development: restart when the code changes.")
@_count("--keep", type=whole(0), help="Finished jobs to keep.  [default: 10000]")
@_time("--min-age", help="Keep every finished job for this long.  [default: 1d]")
@_time("--dead-max-age", help="Delete dead jobs this long after they end.  [default: never]")
@_count("--channel-capacity", help="The bound of the channels between actors.")
@_count("--finalize-batch", help="The most results written in one transaction.")
@click.option(
    "--log-level", type=click.Choice(LEVELS, case_sensitive=False), help="[default: info]"
)
@click.option(
    "--listen", type=address, metavar="HOST:PORT", help="Serve /healthz, /readyz and /metrics."
)
@click.option("--supervisor-fd", type=int, hidden=True)
def worker(
    database: Database,
    targets: tuple[str, ...],
    processes: int | None,
    stop_timeout: float | None,
    log_level: str | None,
    listen: Address | None,
    reload: bool,
    supervisor_fd: int | None,
    **flags: Any,
) -> None:
    """Run jobs until stopped.

    It serves every task in each MODULE. MODULE:NAME calls NAME(url) for an async context manager
    that opens your own resources, client and worker, and yields the worker. Flags win over it.

    SIGTERM or Ctrl-C stops claiming and lets running jobs end. A second one hands them back now.
    """
    project = current_project()
    if not targets and not project:
        raise click.UsageError("Name a module that has tasks, as in `actors worker app.tasks`.")
    if len(targets) > 1 and any(":" in target for target in targets):
        raise click.UsageError(
            "A set-up function chooses its own tasks; give MODULE:NAME alone, or only modules."
        )
    flags = given(flags)
    worker_log = WorkerLog(log_level)
    recycles = supervisor_fd is None and not flags.keys().isdisjoint(_RECYCLE_FLAGS.values())
    if recycles or reload:
        processes = processes or 1
    if processes or listen or adopts_orphans():
        worker_log.start()
        flags |= given({"stop_timeout": stop_timeout, "log_level": log_level})
        supervisor = _supervisor(processes, database, targets, flags, recycles, reload)
        if listen:
            _optional("actors.cli.probes.server", "--listen").serve(
                listen, database, supervisor.statuses
            )
        sys.exit(trio.run(supervisor.run))

    if isinstance(sys.stdout, io.TextIOWrapper):
        # Into a pipe, as in a container, Python would hold back what jobs print until it has 8 KB.
        sys.stdout.reconfigure(line_buffering=True)
    # The module may fork a pool of processes before any client is open.
    with plain_children(), suppress(StoppedEarly):
        stopper = Stopper(HURRIED_TIMEOUT if stop_timeout is None else stop_timeout)
        if supervisor_fd is not None:
            stopper.follow_supervisor(supervisor_fd)
        imported = [import_target(target) for target in targets]
        if imported and imported[0][1]:
            worker_log.start()
            opener = _users_opener(*imported[0], database)
        else:
            tasks = _tasks_of([module for module, _ in imported], project)
            worker_log.start()
            worker_log.finish_set_up()
            opener = functools.partial(_open_for_tasks, tasks, database)
        opener = functools.partial(_once_upgraded, opener, database, stopper)
        opener = functools.partial(_with_flags, opener, database, project, flags, stopper)
        label = " ".join(targets) or "the worker"
        stopper.wait_to_begin()
        trio.run(_serve, opener, label, stopper, stop_timeout, worker_log)


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _optional(module: str, flag: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Failure(f"{flag} cannot be used: {error}") from None


def _supervisor(
    processes: int | None,
    database: Database,
    targets: tuple[str, ...],
    flags: dict[str, Any],
    recycles: bool,
    reload: bool,
) -> Supervisor:
    if sys.platform == "win32":
        raise Failure(
            "--processes, --listen, --reload, --max-jobs and --max-memory need Linux, macOS or "
            "another Unix"
        )
    project = current_project()
    # Without -P, a file such as email.py in this directory would hide the standard library's.
    program = project.command if project else [sys.executable, "-P", "-m", "actors"]
    command = [*program, "worker", *targets]
    for option, value in flags.items():
        for each in value if isinstance(value, tuple) else [value]:
            command += [_flag(option), f"{each:f}" if isinstance(each, float) else str(each)]
    # In the environment, the password stays out of the list of processes.
    environment = os.environ | given({"ACTORS_DB": database.url, "ACTORS_SCHEMA": database.schema})
    if reload:  # A spare would have the old code.
        reloading = _optional("actors.cli.worker.reloading", "--reload")
        saves = reloading.watch(reloading.folders_of(targets))
        return Supervisor(command, environment, processes, saves=saves)
    return Supervisor(command, environment, processes, keeps_spare=recycles)


def _tasks_of(modules: list[ModuleType], project: Project | None) -> list[AnyTask]:
    if project:
        return project.tasks(modules)
    return distinct(task for module in modules for task in tasks_in(module).values())


@asynccontextmanager
async def _with_flags(
    opener: Opener,
    database: Database,
    project: Project | None,
    flags: dict[str, Any],
    stopper: Stopper,
) -> AsyncIterator[actors.Worker]:
    options = dict(flags)
    if queues := options.pop("queue", None):
        options["queues"] = queues
    if children := options.pop("job_processes", None):
        options["processes"] = children
    bounds: dict[str, Any] = {
        bound: options.pop(bound)
        for bound in ("keep", "min_age", "dead_max_age")
        if bound in options
    }
    recycle = {x: options.pop(flag) for x, flag in _RECYCLE_FLAGS.items() if flag in options}
    wanted = overrides.Overrides(
        database.url,
        database.schema,
        project_client={"converter": database.converter, "headers": database.headers},
        project_options=project.worker_options() if project else {},
        project_schedules=project.schedules() if project else (),
        worker_options=options,
        retention_bounds=bounds,
        recycle_bounds=recycle,
        process=overrides.Process(stopper.on_drain, stopper.is_stopping, stopper.replace),
    )
    overrides.current.set(wanted)
    async with opener() as opened:
        wanted.end_set_up()
        if wanted.schema and not wanted.schema_was_used:
            raise Failure("the schema is for the URL that the set-up function is given; open that")
        yield opened


@asynccontextmanager
async def _once_upgraded(
    opener: Opener, database: Database, stopper: Stopper
) -> AsyncIterator[actors.Worker]:
    """While older workers are alive, wait as if ready, or a rolling deploy would never end."""
    async with AsyncExitStack() as stack:
        while True:
            try:
                opened = await stack.enter_async_context(opener())
                break
            except Exception as error:
                if not isinstance(sole(error), actors.UpgradeBlocked):
                    raise
            log.warning("waiting to upgrade the tables until the older release's workers have left")
            stopper.pass_probes()
            await trio.sleep(_UPGRADE_SECONDS)
            while await _is_upgrade_blocked(database):  # A set-up function may be costly to rerun.
                await trio.sleep(_UPGRADE_SECONDS)
        yield opened


async def _is_upgrade_blocked(database: Database) -> bool:
    try:
        async with database.open():
            return False
    except actors.StoreError as error:
        return isinstance(error, actors.UpgradeBlocked)


@asynccontextmanager
async def _open_for_tasks(tasks: list[AnyTask], database: Database) -> AsyncIterator[actors.Worker]:
    async with (
        database.open(create=True) as client,
        actors.open_worker(client, tasks) as opened,
    ):
        log.info("serving %s from %s", ", ".join(task.name for task in tasks), client.location)
        yield opened


def _users_opener(module: ModuleType, factory: str, database: Database) -> Opener:
    target = f"{module.__name__}:{factory}"
    if not hasattr(module, factory):
        public = (each for each in vars(module) if not each.startswith("_"))
        raise Failure(f"{module.__name__} has no {factory!r}{suggest(factory, public)}")
    function = getattr(module, factory)
    if isinstance(function, actors.Task):
        raise Failure(f"{target} is a task; serve it with `actors worker {module.__name__}`")

    def open_it() -> AbstractAsyncContextManager[actors.Worker]:
        manager = function(database.url)
        if not isinstance(manager, AbstractAsyncContextManager):
            getattr(manager, "close", lambda: None)()  # Or Python warns of an unawaited coroutine.
            raise Failure(
                f"{target} must return an async context manager: "
                "decorate it with @contextlib.asynccontextmanager, and yield the worker"
            )
        return manager

    return open_it


async def _serve(
    opener: Opener, target: str, stopper: Stopper, timeout: float | None, worker_log: WorkerLog
) -> None:
    with stopper.cancellable():
        async with AsyncExitStack() as stack:
            try:
                opened = await stack.enter_async_context(opener())
            except Exception as error:
                if isinstance(sole(error), actors.ActorsError | Failure):
                    raise
                log.debug("%s failed to start", target, exc_info=True)
                raise Failure(f"{target} failed to start: {located(error)}") from None
            worker_log.finish_set_up()
            if isinstance(opened, actors.Worker):
                stopper.timeout = opened.grace + opened.lease if timeout is None else timeout
                log.info("worker %d is ready, with concurrency %d", opened.id, opened.concurrency)
                await stopper.serve(opened)
                log.info("stopping, with %d running; signal again to skip the wait", opened.running)
        if not isinstance(opened, actors.Worker):
            raise Failure(f"{target} must yield the worker, not {type(opened).__name__}")
    log.info("stopped")
