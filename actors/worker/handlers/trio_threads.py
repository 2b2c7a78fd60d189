"""Async handlers that are past their timeout inside `trio.to_thread.run_sync`.

trio holds a cancel back until that call's thread returns, which on a dead socket is never. Such an
attempt is stuck as a `def` is, and `stuck.py` has the rules. Here its whole task is left behind.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CoroutineType, GeneratorType
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from actors.client.waiting import current_job_var
from actors.model.work import Claim, Outcome
from actors.worker.attempts.state import WorkerContext
from actors.worker.handlers.attempt import Attempt
from actors.worker.handlers.stuck import StuckThreads

_POLL_SECONDS = 0.5
_SECONDS_PAST_TIMEOUT = 1.0


@enable_ki_protection
async def watch(
    nursery: trio.Nursery,
    context: WorkerContext,
    stuck_threads: StuckThreads,
    attempts: Mapping[Claim, Attempt],
    report: Callable[[list[Outcome]], None],
) -> None:
    """`nursery` has the handlers' tasks. A handler that is left behind gives a second outcome."""

    @enable_ki_protection
    async def see_out(attempt: Attempt) -> None:
        def leave_behind() -> None:
            if not attempt.has_returned:
                report([attempt.raised(attempt.timeout_error(), cancelled=True)])

        async def wait_for_thread() -> None:
            while attempt.scope:
                await trio.sleep(_POLL_SECONDS)

        await stuck_threads.see_out(attempt, attempt.deadline, leave_behind, wait_for_thread)
        known.remove(attempt)

    known: set[Attempt] = set()
    while True:
        await trio.sleep(context.store.clock.poll_interval(_POLL_SECONDS))
        long_ago = context.now() - _SECONDS_PAST_TIMEOUT
        overdue = {x for x in attempts.values() if x.scope and x.deadline < long_ago} - known
        for task in _tasks_under(nursery) if overdue else ():
            attempt = getattr(task.context.get(current_job_var), "_attempt", None)
            is_new = attempt in overdue and attempt not in known
            # A child process is waited for in a thread too, but never for long.
            if attempt and is_new and not attempt.runner and _awaits_a_thread(task.coro):
                known.add(attempt)
                nursery.start_soon(see_out, attempt)


def _tasks_under(nursery: trio.Nursery) -> Iterator[trio.lowlevel.Task]:
    for task in nursery.child_tasks:
        yield task
        for inner in task.child_nurseries:
            yield from _tasks_under(inner)


def _awaits_a_thread(awaited: Any) -> bool:
    while isinstance(awaited, CoroutineType | GeneratorType):
        if isinstance(awaited, GeneratorType):  # `in_trio._resume` steps its `run` by hand.
            awaited = awaited.gi_yieldfrom or inspect.getgeneratorlocals(awaited).get("run")
        elif awaited.cr_code is trio.to_thread.run_sync.__code__:
            return True
        else:
            awaited = awaited.cr_await
    return False
