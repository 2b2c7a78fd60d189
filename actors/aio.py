"""The interface for asyncio code: `async with actors.aio.open_client(url) as client`."""

from typing import TYPE_CHECKING

from actors.client import Events, Job
from actors.client.aio import Client, open_client
from actors.client.enqueue_on import enqueue_on_async as enqueue_on
from actors.worker.handlers.children import Children
from actors.worker.handlers.context import AsyncioJobContext as JobContext
from actors.worker.handlers.context import current_asyncio_job as current_job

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
    from actors.worker.hosted import AsyncioWorker as Worker
    from actors.worker.hosted import open_asyncio_worker as open_worker
else:
    # A program that only enqueues starts sooner without the worker.
    _LAZY = {"Worker": "AsyncioWorker", "open_worker": "open_asyncio_worker"}

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from actors.worker import hosted

        return getattr(hosted, _LAZY[name])
