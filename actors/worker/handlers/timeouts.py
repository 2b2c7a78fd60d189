"""One timer for the timeouts of all attempts.

Nearly all end in time, and a timer for each would cost more than the rest of a short job.
"""

from collections.abc import Callable, Collection

import trio
from trio.lowlevel import enable_ki_protection

from actors.worker.handlers.attempt import Attempt

# Each look goes through all the attempts, so deadlines that are close together share one.
_REST_PER_ATTEMPT = 1e-5


class Timeouts:
    def __init__(self, attempts: Collection[Attempt], time_out: Callable[[Attempt], None]) -> None:
        """`attempts` is a live view. `time_out` is called once for each that passes its timeout."""
        self._attempts = attempts
        self._time_out = time_out
        self._wait = trio.CancelScope()

    def look_within(self, seconds: float) -> None:
        self._wait.deadline = min(self._wait.deadline, trio.current_time() + seconds)

    @enable_ki_protection
    async def run(self) -> None:
        while True:
            with self._wait:
                await trio.sleep_forever()
            self._wait = trio.CancelScope()
            self._look()

    def _look(self) -> None:
        now, seconds_left = trio.current_time(), []
        for attempt in list(self._attempts):
            if not attempt.claim.timeout or attempt.is_overdue:
                continue
            if attempt.started_at < 0:
                seconds_left.append(attempt.claim.timeout)
            elif attempt.deadline > now:
                seconds_left.append(attempt.deadline - now)
            else:
                attempt.is_overdue = True
                self._time_out(attempt)
        if seconds_left:
            self.look_within(max(min(seconds_left), _REST_PER_ATTEMPT * len(seconds_left)))
