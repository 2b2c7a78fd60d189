"""Where Django is loaded, its connections are recycled round each `def`, as round a request.

Django keeps a connection for each thread, and checks it only where a framework marks the ends of a
unit of work. Without that, a connection that the server has dropped would fail every later job.
"""

import logging
import sys
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("actors")


def recycle_round(function: Callable[[], Any]) -> Any:
    if "django.db" in sys.modules:
        _tidy_up(_recycle)
    try:
        return function()
    finally:
        if "django.db" in sys.modules:  # The function may be what loaded it.
            _tidy_up(_recycle)


def close_all() -> None:
    """For a thread that is about to end."""
    if "django.db" in sys.modules:
        _tidy_up(lambda db: db.connections.close_all())


def _recycle(db: Any) -> None:
    db.reset_queries()
    db.close_old_connections()


def _tidy_up(step: Callable[[Any], None]) -> None:
    try:
        # These imports wait, should another thread be in the middle of them.
        conf, db = __import__("django.conf").conf, __import__("django.db").db
        if conf.settings.configured:
            step(db)
    except Exception:  # The job's outcome is the handler's alone.
        logger.exception("Django's connections could not be recycled")
