"""Where Django is loaded, its connections are recycled round each job, as round a request.

Django keeps a connection for each thread, and checks it only where a framework marks the ends of a
unit of work. Without that, a connection that the server has dropped would fail every later job.
"""

import functools
import logging
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

logger = logging.getLogger("actors")

DEFAULT_CONCURRENCY = 20
"""Each job may hold a connection, and a stock server has 100, which the site needs too."""

_this_thread = threading.local()
_of_other_threads: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = threading.Lock()


def is_in_use() -> bool:
    conf = sys.modules.get("django.conf")
    return bool(conf and hasattr(conf, "settings") and conf.settings.configured)


def is_in_atomic_block() -> bool:
    """Whether the calling thread is in a `transaction.atomic()`, other than a `TestCase`'s own."""
    if not is_in_use() or not (db := sys.modules.get("django.db")):
        return False
    connections = db.connections.all(initialized_only=True)
    return any(not block._from_testcase for each in connections for block in each.atomic_blocks)


def recycle_round(function: Callable[[], Any]) -> Any:
    """For a thread that runs one plain `def` at a time."""
    if "django.db" in sys.modules:
        _tidy_up(_recycle)
    try:
        return function()
    finally:
        if "django.db" in sys.modules:  # The function may be what loaded it.
            _tidy_up(_recycle)


async def with_own_thread(handler: Callable[[], Awaitable[Any]]) -> Any:
    """Like a request under ASGI, an asyncio job has a thread for the ORM, and its connections."""
    from asgiref.sync import SyncToAsync, ThreadSensitiveContext

    async with ThreadSensitiveContext() as context:
        try:
            return await handler()
        finally:
            # The block would wait for that thread, and so let a stuck query outlast a timeout.
            if thread := SyncToAsync.context_to_thread_executor.pop(context, None):
                thread.submit(close_all)
                thread.shutdown(wait=False)


def check_those_of_other_threads() -> None:
    """Have Django test them at their next use. Such threads, as `to_thread`'s, serve many jobs."""
    if "django.db" not in sys.modules or not is_in_use():
        return
    _follow_new_connections()
    with _lock:
        for connection in _of_other_threads:
            if not connection.in_atomic_block:
                connection.health_check_enabled, connection.health_check_done = True, False


def close_all() -> None:
    """For a thread that is about to end."""
    if "django.db" in sys.modules:
        _tidy_up(lambda connection: connection.close())


@functools.cache
def _follow_new_connections() -> None:
    from django.db.backends.signals import connection_created

    def note(connection: Any, **_: Any) -> None:
        if not hasattr(_this_thread, "is_recycled"):
            with _lock:
                _of_other_threads.add(connection)

    connection_created.connect(note, weak=False)


def _recycle(connection: Any) -> None:
    connection.queries_log.clear()
    connection.close_if_unusable_or_obsolete()


def _tidy_up(step: Callable[[Any], None]) -> None:
    _this_thread.is_recycled = True
    try:
        # These imports wait, should another thread be in the middle of them.
        conf, db = __import__("django.conf").conf, __import__("django.db").db
        if conf.settings.configured:
            for connection in db.connections.all(initialized_only=True):
                if not connection.allow_thread_sharing:  # That is a test's own.
                    step(connection)
    except Exception:  # The job's outcome is the handler's alone.
        logger.exception("Django's connections could not be recycled")
