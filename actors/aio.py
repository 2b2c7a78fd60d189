"""The client for asyncio programs: `async with actors.aio.open_client(url) as client`."""

from actors.client import Events, Job
from actors.client.aio import Client, open_client
from actors.client.sync import enqueue_on_async as enqueue_on

__all__ = ["Client", "Events", "Job", "enqueue_on", "open_client"]
