"""All that we use of trio beyond its public interface, for want of a public way.

`tests/worker/test_trio_private.py` pins each. Run it before raising the bound on trio.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Protocol

import trio
from trio._core import _run, _thread_cache
from trio._threads import PARENT_TASK_DATA

RaiseCancel = Callable[[], NoReturn]

NURSERY_EXIT = "NurseryManager.__aexit__"
"""The function in which a task waits for its children."""

innermost_scope: Callable[[trio.lowlevel.Task], Any] = operator.attrgetter("_cancel_status")
"""Stands for a task's innermost cancel scope. It differs once a handler has left one open."""


class CancelRegister(Protocol):
    def __getitem__(self, index: int) -> RaiseCancel | None:
        """What `trio.from_thread.check_cancelled` is to call, if anything."""


def scopes_round(task: trio.lowlevel.Task) -> Iterator[trio.CancelScope]:
    """Innermost first, and on through its ancestors'."""
    status = innermost_scope(task)
    while status:
        yield status._scope
        status = status.parent


def is_cancelled(scope: trio.CancelScope) -> bool:
    """For any thread. `cancel_called` reads trio's clock."""
    return scope._cancel_called


def shared_by_ends(channel: object) -> object:
    """The same for both ends of a memory channel. Anything else stands for itself."""
    return getattr(channel, "_state", channel)


def new_cancelled(reason: str) -> trio.Cancelled:
    return trio.Cancelled._create(source="explicit", reason=reason)


def adopt_thread(cancels: CancelRegister, token: trio.lowlevel.TrioToken | None) -> None:
    """Make `trio.from_thread` work in the calling thread, as if `to_thread` had started it.

    With no token, only `check_cancelled` does.
    """
    data: Any = PARENT_TASK_DATA
    data.cancel_register = cancels
    if token:
        data.token, data.abandon_on_cancel = token, True


def system_tasks() -> Iterable[trio.lowlevel.Task]:
    """Among them is each call of `trio.from_thread.run`, in a copy of its thread's context."""
    root = trio.lowlevel.current_root_task()
    assert root
    _, system_nursery, _ = root.child_nurseries
    return system_nursery.child_tasks


def abort_wait(task: trio.lowlevel.Task, raise_cancel: RaiseCancel) -> bool:
    """End a task's wait as a cancel would. False if it is not waiting, or is shielded."""
    is_shielded = any(scope.shield for scope in scopes_round(task))
    if can_abort := task._abort_func is not None and not is_shielded:
        task._attempt_abort(raise_cancel)
    return can_abort


def forget_run() -> None:
    """After a fork inside `trio.run`, so that the child may start one of its own."""
    vars(_run.GLOBAL_RUN_CONTEXT).clear()


def forget_idle_threads() -> None:
    """After a fork from C, since trio would hand work to its parent's."""
    _thread_cache.THREAD_CACHE.__init__()  # type: ignore[misc]
