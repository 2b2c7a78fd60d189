"""The interface for asyncio code: `async with actors.aio.open_client(url) as client`."""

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
    "current_job",
    "enqueue_on",
    "open_client",
]
