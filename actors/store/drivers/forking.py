"""Makes a child that a handler forks behave as it would under plain Python.

`multiprocessing` forks without starting a new program, so its child keeps the worker's signal
handlers. Those only pass the signal to an event loop, which does not run in the child. Left alone,
the child would ignore `Process.terminate()`, and whoever joins it would wait for ever.

It would also keep the worker's connections open, and so the locks of a worker that was killed.

A child that starts a new program, as with `subprocess`, needs none of this: `exec` resets it.

uWSGI forks from C, where Python's hooks do not run. Such a child finds out by its process id.
"""

import functools
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import sniffio

from actors.store.drivers import trio_private

# The packages whose signal handlers need the parent's event loop. An application's own are kept.
_LOOP_PACKAGES = ("actors", "trio", "trio_asyncio")


class _File(Protocol):
    def fileno(self) -> int: ...


_private_files: weakref.WeakSet[_File] = weakref.WeakSet()
_open_blocks: set[object] = set()
# For each thread that is in the middle of a fork, the signals that it had blocked before.
_masks: dict[int, set[int | signal.Signals]] = {}
_late_hooks: list[Callable[[], object]] = []
_noticing = threading.Lock()
_pid = os.getpid()


@contextmanager
def plain_children() -> Iterator[None]:
    """A child that any thread forks during this block loses the event loop's signal handlers."""
    _register_hooks()
    block = object()
    _open_blocks.add(block)
    try:
        yield
    finally:
        _open_blocks.discard(block)


def keep_from_children(file: _File) -> None:
    """No forked child holds this socket or pipe open, so its other end sees this process die."""
    _register_hooks()
    _private_files.add(file)


def after_fork_from_c(hook: Callable[[], object]) -> None:
    """Have `notice_fork` call this. Nothing was prepared for that fork, and it may be long ago."""
    _register_hooks()
    _late_hooks.append(hook)


def notice_fork() -> None:
    """Call this before using anything that a parent may have opened."""
    global _pid
    if _pid != os.getpid():
        with _noticing:
            if _pid != os.getpid():
                _drop_private_files()
                trio_private.forget_idle_threads()
                for hook in _late_hooks:
                    hook()
                _pid = os.getpid()


@functools.cache  # Python cannot remove such hooks, so they are added once.
def _register_hooks() -> None:
    if sys.platform != "win32":
        os.register_at_fork(
            before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_reset_child
        )


def _loop_signals() -> list[int]:
    def package(handler: object) -> str:
        return str(getattr(handler, "__module__", "")).partition(".")[0]

    return [n for n in signal.valid_signals() if package(signal.getsignal(n)) in _LOOP_PACKAGES]


def _block_signals() -> None:
    # A signal that reached the child before its handlers were reset would be lost. Blocked, it
    # waits, so `terminate()` works even straight after `start()`.
    if _open_blocks:
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _loop_signals())


def _unblock_signals() -> None:
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _drop_private_files() -> None:
    # The objects still own their numbers, and may close them, so those must not be used again.
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for file in _private_files:
            with suppress(Exception):  # It has been closed.
                os.dup2(nothing.fileno(), file.fileno(), inheritable=False)


def _reset_child() -> None:
    global _pid
    _pid = os.getpid()
    if _private_files:
        _drop_private_files()
    if _open_blocks:
        _open_blocks.clear()
        signal.set_wakeup_fd(-1)  # Or the child's signals would wake the parent's loop.
        for number in _loop_signals():
            interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if interrupt else signal.SIG_DFL)
        _reset_thread()
    _unblock_signals()


def _reset_thread() -> None:
    """The thread that forked is the child's main thread, and should pass for one."""
    trio_private.forget_run()
    # Or httpx and anyio would use trio inside the child's `asyncio.run`.
    sniffio.thread_local.name = None
    # A `def` runs in a daemon thread, and new threads inherit that: the child would exit without
    # waiting for them. The public `daemon` cannot be set on a thread that has started.
    threading.current_thread()._daemonic = False  # type: ignore[attr-defined]
