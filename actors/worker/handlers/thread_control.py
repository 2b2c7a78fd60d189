"""Reaching into a handler's thread: with trio's cancel, and with an exception at its timeout."""

import ctypes
import sys
import threading
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NoReturn, Protocol

import trio

from actors.client.links.background import Crossing
from actors.client.links.blocking import BlockingLink
from actors.client.waiting import current_job_var
from actors.store.drivers import trio_private
from actors.tasks.task import Task

# An exception in the middle of these could leave a transaction open, or a job half recorded.
_OWN_PACKAGES = tuple(f"actors.{name}." for name in ("client", "model", "store", "tasks", "worker"))


class TimedOut(BaseException):
    """Raised in a thread that is past its timeout. `except Exception` does not swallow it."""


class _Stoppable(Protocol):
    @property
    def is_ending(self) -> bool: ...


class Cancels:
    """Where `trio.from_thread.check_cancelled` looks, for whichever job the thread is running."""

    job: _Stoppable | None = None

    def __getitem__(self, index: int) -> Callable[[], NoReturn] | None:
        return raise_cancelled if self.job and self.job.is_ending else None


def cancelled() -> trio.Cancelled:
    return trio_private.new_cancelled("the job is to stop")


def raise_cancelled() -> NoReturn:
    raise cancelled()


def pass_for_trio_thread(token: trio.lowlevel.TrioToken) -> Cancels:
    """Make `trio.from_thread` work in the calling thread, as if `to_thread` had started it."""
    trio_private.adopt_thread(cancels := Cancels(), token)
    return cancels


def pass_for_uncancelled_thread() -> None:
    """Let a `def` that calls `trio.from_thread.check_cancelled` run where there is no trio."""
    trio_private.adopt_thread(Cancels(), None)


class Interruptible:
    """One call in a thread, which the event loop can end with `TimedOut`."""

    def __init__(self) -> None:
        self.was_interrupted = False
        self.traceback: TracebackType | None = None
        """Where the call was when it was last to be interrupted."""
        self._is_held_up = False  # By a call into trio, with the exception waiting behind it.
        self._thread_id: int | None = None
        self._job: object = None  # It marks the thread's calls into trio.
        self._lock = threading.Lock()

    def run(self, function: Callable[[], Any]) -> Any:
        self._job, self._thread_id = current_job_var.get(None), threading.get_ident()
        try:
            return function()
        finally:
            with self._lock:
                self._job = self._thread_id = None

    def interrupt(self) -> bool:
        """Raise at the thread's next Python instruction. False, if it must be tried again soon."""
        if (job := self._job) is None or not (self._is_held_up or self.raise_in_thread()):
            return False
        self._is_held_up = not _cancel_calls_into_trio(job)
        return not self._is_held_up

    def raise_in_thread(self) -> bool:
        with self._lock:
            if self._thread_id is None:
                return False
            frame = sys._current_frames().get(self._thread_id)
            self.traceback = _traceback_to(frame)
            if not (call := _blocking_call_in(frame)) and _in_own_code(frame):
                return False
            self.was_interrupted = True
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread_id), ctypes.py_object(TimedOut)
            )
        if call:
            call.cancel()
        return True


def _traceback_to(frame: FrameType | None) -> TracebackType | None:
    entry = None
    while frame and frame.f_code is not Interruptible.run.__code__:
        entry = TracebackType(entry, frame, frame.f_lasti, frame.f_lineno)
        frame = frame.f_back
    return entry


def _blocking_call_in(frame: FrameType | None) -> Crossing[Any] | None:
    """A blocking client's call, if the thread waits for one. That is ready for any exception."""
    is_waiting = frame and frame.f_code is BlockingLink._call.__code__
    return frame.f_locals.get("call") if frame and is_waiting else None


def call_step(function: Callable[[], Any]) -> Any:
    """Call the function of a workflow's step. This frame marks where the user's code resumes."""
    return function()


def _in_own_code(frame: FrameType | None) -> bool:
    """Whether any of our code runs inside the handler or its step, or neither runs at all."""
    handler_runs = False
    while frame:
        if frame.f_code is call_step.__code__:
            return False
        if frame.f_globals.get("__name__", "").startswith(_OWN_PACKAGES):
            if frame.f_code.co_name == "call_with":
                return not handler_runs
            if frame.f_code is not Task.__call__.__code__:  # That only passes a call on.
                return True
        handler_runs, frame = True, frame.f_back
    return True


def _cancel_calls_into_trio(job: object) -> bool:
    """A thread inside `trio.from_thread.run` runs no instruction until that call has ended.

    False if one cannot be cancelled just now.
    """

    def time_out() -> NoReturn:
        raise TimedOut  # A nursery would ignore a `Cancelled` that no scope has caused.

    calls = [x for x in trio_private.system_tasks() if x.context.get(current_job_var) is job]
    # One is shielded while the client commits, perhaps for other callers too.
    return all([trio_private.abort_wait(task, time_out) for task in calls])  # noqa: C419 - Try each.
