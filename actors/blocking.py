"""The interface for code with no event loop: `client = actors.blocking.open_client(url)`."""

from typing import TYPE_CHECKING

from actors.client import enqueue_on
from actors.client.blocking import Client, Events, Job, open_client
from actors.worker.handlers.children import BlockingChildren as Children
from actors.worker.handlers.context import BlockingJobContext as JobContext
from actors.worker.handlers.context import current_blocking_job as current_job

__all__ = [
    "Children",
    "Client",
    "Events",
    "Job",
    "JobContext",
    "Worker",
    "current_job",
    "enqueue_on",
    "open_client",
    "open_worker",
]

if TYPE_CHECKING:
    from actors.worker.hosted import BlockingWorker as Worker
    from actors.worker.hosted import open_blocking_worker as open_worker
else:
    # A program that only enqueues starts sooner without the worker.
    _LAZY = {"Worker": "BlockingWorker", "open_worker": "open_blocking_worker"}

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from actors.worker import hosted

        return getattr(hosted, _LAZY[name])
