"""What each worker process tells its supervisor, and what follows for the two probes."""

import json
import time
from collections.abc import Collection
from typing import NamedTuple, Self

STATUS_SECONDS = 0.5
"""The time from one status to the next."""
LONGEST_STALL = 600.0
"""A worker whose event loop makes no turn for this long has given its jobs up, and is not live."""


class Status(NamedTuple):
    stop_timeout: float
    lease: float
    is_ready: bool
    was_drained: bool
    """Whether it is stopping because of `drain_worker`, and so is not to be replaced."""
    turned_at: float
    """When its event loop last made a turn. A machine's processes share `time.monotonic`."""
    sent_at: float
    is_retiring: bool = False
    """Whether it takes no more jobs, and wants another process to take its place."""

    def to_line(self) -> bytes:
        return json.dumps(self).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> Self:
        return cls(*json.loads(line))


def is_live(statuses: Collection[Status]) -> bool:
    """False only if a restart would help. A worker that is still starting has no status."""
    return all(time.monotonic() - each.turned_at <= LONGEST_STALL for each in statuses)


def is_ready(statuses: Collection[Status]) -> bool:
    return any(
        each.is_ready and time.monotonic() - each.sent_at <= max(each.lease, 2 * STATUS_SECONDS)
        for each in statuses
    )
