"""The client for programs with no event loop: `client = actors.blocking.open_client(url)`."""

from actors.client import enqueue_on
from actors.client.blocking import Client, Events, Job, open_client

__all__ = ["Client", "Events", "Job", "enqueue_on", "open_client"]
