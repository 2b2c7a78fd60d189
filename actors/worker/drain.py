"""Whether a worker is draining, and how it comes to be asked to."""

import logging
from contextlib import suppress

import trio

from actors.model import overrides
from actors.model.recycle import Recycle

logger = logging.getLogger("actors")


class Drain:
    def __init__(self) -> None:
        self.requested = trio.Event()
        """Set by `drain_worker`."""
        flags = overrides.current.get() or overrides.Overrides()
        self.bounds = Recycle(**flags.recycle_bounds) if flags.recycle_bounds else None
        """Past these, the worker is to be replaced."""
        self._process = flags.process
        self.token = trio.lowlevel.current_trio_token()
        self._has_begun = self._was_requested = self._has_deadline = False

    @property
    def has_begun(self) -> bool:
        """Any thread may ask. A process hears of its signal even while the loop is blocked."""
        return self._has_begun or self._process.is_stopping()

    @property
    def is_stop(self) -> bool:
        """Whether jobs are to be cut short, so that a kill now is not of their making.

        A worker that is only past its bounds waits for its jobs. One of those may yet kill it.
        """
        return self._has_deadline or self._was_requested or self._process.is_stopping()

    def begin(self, *, has_deadline: bool = False) -> None:
        self._has_begun = True
        self._has_deadline |= has_deadline

    def replace(self, reason: str, *, waits_for_jobs: bool = False) -> bool:
        """Have `actors worker` drain this worker, and start a new process in its place.

        Running jobs get the usual grace, or with `waits_for_jobs` all the time that they need.
        Any thread may call this, and again. In a user's own program it only returns False.
        """
        return self._process.replace(reason, waits_for_jobs)

    def on_request(self) -> bool:
        """Any thread may call this. Returns whether the request is news."""
        if self._was_requested:
            return False
        self._was_requested = self._has_begun = True
        with suppress(trio.RunFinishedError):
            self.token.run_sync_soon(self.requested.set)
        self._process.on_drain()  # First, since writing a log may block.
        logger.info("the worker was asked to drain")
        return True
