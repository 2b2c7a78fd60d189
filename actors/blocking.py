"""The interface for code with no event loop: `client = actors.blocking.open_client(url)`."""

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
    "current_job",
    "enqueue_on",
    "open_client",
]
