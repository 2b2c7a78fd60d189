"""When a run that has begun to wait gives up its slot.

A wait cannot suspend the job at once, since another branch of the handler may be running a step,
or about to wait too. So it parks, and the run is suspended once all has gone quiet.
"""

import time

import trio

from actors.model.steps import StepKey
from actors.store.clock import Clock

# Between two steps a branch is out of sight. This is how long it gets to show up again.
QUIET_LOOKS, _SECONDS_BETWEEN_LOOKS = 25, 0.002


class Suspended(BaseException):
    """Unwinds a workflow that has to wait. Let it pass: the handler runs again afterwards."""


class Suspension:
    def __init__(self, clock: Clock, *, in_threads: bool) -> None:
        self.waits: tuple[StepKey, ...] | None = None
        """What the job is suspended on, once it is."""
        self.has_branches = False
        """Whether the handler is known to do several things at once."""
        self.in_threads = in_threads
        self.replayed = 0
        """How many stored steps and waits the handler has asked for."""
        self._clock = clock
        self._working = 0
        self._ever_begun = 0
        self._parked: set[StepKey] = set()
        self._none_working = trio.lowlevel.ParkingLot()

    def begin_work(self) -> None:
        """A step, or a look at a wait, begins. Nothing is suspended until `end_work`."""
        self.has_branches |= bool(self._working or self._parked)
        self._working += 1
        self._ever_begun += 1

    def end_work(self) -> None:
        self._working -= 1
        if not self._working:
            self._none_working.unpark_all()

    async def park(self, wait: StepKey, look_again_in: float) -> None:
        """Raises `Suspended`, unless other branches are still at work after that many seconds."""
        look_again_at = self._clock.now() + look_again_in
        self._parked.add(wait)
        try:
            while self.waits is None:
                if self._working:
                    with self._clock.move_on_at(look_again_at):
                        await self._none_working.park()
                        continue
                    if self.waits is None:
                        return
                elif await self._stays_quiet() and self.waits is None:
                    self.waits = tuple(sorted(self._parked))
            raise Suspended
        finally:
            self._parked.remove(wait)

    async def pause(self) -> None:
        """Let the handler's other branches move on."""
        if self.in_threads:  # They need real time, whatever the clock.
            await trio.to_thread.run_sync(
                time.sleep, _SECONDS_BETWEEN_LOOKS, limiter=trio.CapacityLimiter(1)
            )
        else:
            await self._clock.pace(_SECONDS_BETWEEN_LOOKS)

    async def _stays_quiet(self) -> bool:
        begun = self._ever_begun
        await trio.lowlevel.checkpoint()
        for _ in range(QUIET_LOOKS if self.has_branches else 0):
            if self._ever_begun != begun or self.waits is not None:
                break
            await self.pause()
        return self._ever_begun == begun
