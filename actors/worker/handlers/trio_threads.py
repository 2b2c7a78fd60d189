"""Async handlers that are past their timeout inside `trio.to_thread.run_sync`.

trio holds a cancel back until that call's thread returns, which on a dead socket is never. Such an
attempt is stuck as a `def` is, and `stuck.py` has the rules. Here its whole task is left behind.
"""

import inspect
from collections.abc import Iterator
from types import CoroutineType, GeneratorType
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from actors.worker.handlers.attempt import Attempt, OnOutcomes
from actors.worker.handlers.stuck import StuckThreads

_POLL_SECONDS = 0.5
_SECONDS_PAST_TIMEOUT = 1.0


@enable_ki_protection
async def watch(attempt: Attempt, stuck_threads: StuckThreads, report: OnOutcomes) -> None:
    """From its timeout until it has ended. One that is left behind gives a second outcome."""

    def leave_behind() -> None:
        if not attempt.has_returned:
            report([attempt.raised(attempt.timeout_error(), cancelled=True)])

    async def wait_for_thread() -> None:
        while attempt.scope:
            await trio.sleep(_POLL_SECONDS)

    await trio.sleep(_SECONDS_PAST_TIMEOUT)
    while attempt.scope and attempt.waits_in:
        if any(_awaits_a_thread(task.coro) for task in _with_descendants(attempt.waits_in)):
            await stuck_threads.see_out(attempt, attempt.deadline, leave_behind, wait_for_thread)
        await trio.sleep(_POLL_SECONDS)


def _with_descendants(task: trio.lowlevel.Task) -> Iterator[trio.lowlevel.Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from _with_descendants(child)


def _awaits_a_thread(awaited: Any) -> bool:
    while isinstance(awaited, CoroutineType | GeneratorType):
        if isinstance(awaited, GeneratorType):  # `in_trio._resume` steps its `run` by hand.
            awaited = awaited.gi_yieldfrom or inspect.getgeneratorlocals(awaited).get("run")
        elif awaited.cr_code is trio.to_thread.run_sync.__code__:
            return True
        else:
            awaited = awaited.cr_await
    return False
