"""The objects through which programs enqueue, watch and steer jobs."""

from actors.client.client import Client, open_client
from actors.client.enqueue_on import enqueue_on
from actors.client.events import Events
from actors.client.job import Job

__all__ = ["Client", "Events", "Job", "enqueue_on", "open_client"]
