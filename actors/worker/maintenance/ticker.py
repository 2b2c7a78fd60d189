"""The loop that ticks schedules: those in this worker's code, and all stored ones."""

import logging
import math
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import Contended, StoreAway, StoreLost
from actors.model.schedules import Definition
from actors.model.validation import printable
from actors.store import schedules
from actors.store.wakeups import Topic
from actors.worker.maintenance.chores import Chores

logger = logging.getLogger("actors")

_POLL_SECONDS = 0.9  # So that a new schedule is seen within a second where no wakeup comes.
_PACE_SECONDS = 0.25
# How long a schedule is passed over: while another worker ticks it, and after an error.
_LOCKED_SECONDS, _TROUBLE_SECONDS = 0.05, 0.5


class Ticker:
    def __init__(self, chores: Chores, in_code: Mapping[str, Definition]) -> None:
        self._chores = chores
        self._in_code = in_code
        self._passed_over: dict[str, float] = {}  # Until when.
        self._logged: dict[str, str] = {}  # The last error of each that cannot tick.

    @enable_ki_protection
    async def run(self) -> None:
        clock = self._chores.clock
        with self._chores.store.wakeups.listen(Topic.SCHEDULE) as wakeup:
            while True:
                wakeup.take_news()
                due = await self._chores.patience.retry(self._find_due)
                if due.names:
                    await self._tick(due.names)
                    continue
                retry_in = min(self._passed_over.values(), default=math.inf) - trio.current_time()
                # Rounding can leave a wait too short to move the clock.
                wait = max(min(due.wait, retry_in, clock.poll_interval(_POLL_SECONDS)), 1e-6)
                with clock.move_on_at(clock.now() + wait):
                    await clock.pace(_PACE_SECONDS)
                    await wakeup.wait()

    def _find_due(self) -> Awaitable[schedules.Due]:
        now = trio.current_time()
        self._passed_over = {name: at for name, at in self._passed_over.items() if at > now}
        passed_over = list(self._passed_over)
        return self._chores.call(schedules.find_due, self._in_code, passed_over, write=False)

    async def _tick(self, names: Sequence[str]) -> None:
        """Together, or else one by one, so that a schedule in trouble holds up no other."""
        tick = partial(self._chores.call, schedules.tick, names, self._in_code, write=True)
        try:
            did_any = await self._chores.patience.retry(tick, on=StoreAway)
        except StoreLost:
            raise
        except Exception as error:  # Anyone can store a schedule, and none may stop every worker.
            if len(names) > 1:
                for name in names:
                    await self._tick([name])
            else:
                self._note_trouble(names[0], error)
        else:
            for name in names:
                self._logged.pop(name, None)
            if not did_any:
                self._pass_over(names, _LOCKED_SECONDS)

    def _note_trouble(self, name: str, error: Exception) -> None:
        self._pass_over([name], _TROUBLE_SECONDS)
        cause = printable(f"{type(error).__name__}: {error}")
        if not isinstance(error, Contended) and self._logged.get(name) != cause:
            self._logged[name] = cause
            logger.error("schedule %s cannot tick: %s", printable(name), cause)

    def _pass_over(self, names: Sequence[str], seconds: float) -> None:
        self._passed_over |= dict.fromkeys(names, trio.current_time() + seconds)
