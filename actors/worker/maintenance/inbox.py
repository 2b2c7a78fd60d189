"""The loop that turns rows of `actors_inbox` into jobs and signals."""

from collections.abc import Sequence

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import Contended, Rejected
from actors.store import inbox
from actors.store.inbox import Order, Row
from actors.store.wakeups import Topic
from actors.worker.maintenance.chores import Chores
from actors.worker.maintenance.inbox_rows import RowReader

_POLL_SECONDS = 1.0
_PACE_SECONDS = 0.02
# After another worker was first. While that one keeps up, reading the same rows is wasted work.
_SECOND_PLACE_SECONDS = 0.1
_LOCKED_SECONDS = 2.0


class Inbox:
    def __init__(self, chores: Chores, reader: RowReader) -> None:
        self._chores = chores
        self._reader = reader
        self._passed_over: dict[int, float] = {}  # Writers' transactions, and until when.

    @enable_ki_protection
    async def run(self) -> None:
        chores, clock = self._chores, self._chores.clock
        with chores.store.wakeups.listen(Topic.INBOX) as wakeup:
            while True:
                wakeup.take_news()
                # After an outage the rows are read again, since their ids may be others' by then.
                if not await chores.patience.retry(self._take_some):
                    await clock.pace(_PACE_SECONDS)
                    await wakeup.wait(clock.poll_interval(_POLL_SECONDS))

    async def _take_some(self) -> bool:
        """False if there was none."""
        now = trio.current_time()
        self._passed_over = {stamp: at for stamp, at in self._passed_over.items() if at > now}
        wanted = self._reader.task_names, list(self._passed_over)
        rows = await self._chores.call(inbox.read, *wanted, write=False)
        if rows and not await self._take(rows, list(map(self._reader.read, rows))):
            await trio.sleep(_SECOND_PLACE_SECONDS)
        return bool(rows)

    async def _take(self, rows: Sequence[Row], orders: Sequence[Order]) -> bool:
        """Together, or else in halves, so that a row in trouble holds up no other.

        False if another worker was there first.
        """
        try:
            return await self._chores.call(inbox.carry_out, orders, write=True)
        except Contended:
            # As when an open transaction has its unique key. Those written after it wait too.
            if len(rows) == 1:
                self._passed_over[rows[0].stamp] = trio.current_time() + _LOCKED_SECONDS
                return True
        except Rejected as error:
            if len(rows) == 1:
                bare = rows[0]._replace(arguments=None, key=None, unique_key=None, tags=None)
                refusal = [self._reader.refuse(bare, error)]
                return await self._chores.call(inbox.carry_out, refusal, write=True)
        middle = len(rows) // 2
        for half in (range(middle), range(middle, len(rows))):
            left = [n for n in half if rows[n].stamp not in self._passed_over]
            if left and not await self._take([rows[n] for n in left], [orders[n] for n in left]):
                return False
        return True
