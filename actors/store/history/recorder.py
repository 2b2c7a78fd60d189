"""The attempts that have ended in this process and are not yet in the stored history.

Storing them with their outcomes would add a statement to every commit. So they are gathered here,
at the cost of three appends for each, and stored about once a second.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

import trio

from actors.model.periods import Histogram, Tally
from actors.model.work import Ending, Outcome
from actors.store.history import periods
from actors.store.history.periods import MINUTE, Place


@dataclass(slots=True)
class _Attempts:
    endings: list[Ending] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)
    runs: list[float] = field(default_factory=list)

    def tally(self) -> Tally:
        count = self.endings.count
        return Tally(
            succeeded=count(Ending.COMPLETED) + count(Ending.SPAWNED),
            failed=count(Ending.FAILED),
            waits=Histogram.of(self.waits),
            runs=Histogram.of(self.runs),
        )


class HistoryRecorder:
    def __init__(self) -> None:
        self._news = trio.Event()
        self._attempts: dict[tuple[int, str, str], _Attempts] = defaultdict(_Attempts)
        self._unstored: dict[Place, Tally] = defaultdict(Tally)
        self._storing = trio.Lock()

    def add(self, outcomes: Sequence[Outcome]) -> None:
        """They have ended together, one for each job."""
        self._news.set()
        last = outcomes[-1]
        minute = int((last.claim.origin.claimed_at + last.duration) // MINUTE) * MINUTE
        origin = None
        for each in outcomes:
            claim = each.claim
            if claim.origin is not origin:
                origin = claim.origin
                attempts = self._attempts[minute, origin.queue, origin.task]
            attempts.endings.append(each.ending)
            attempts.waits.append(origin.claimed_at - claim.run_at)
            attempts.runs.append(each.duration)

    async def wait_for_news(self) -> None:
        await self._news.wait()

    async def flush(self, write: Callable[..., Awaitable[object]]) -> None:
        """If `write` fails or is cancelled, the attempts are kept for the next flush."""
        async with self._storing:
            if self._news.is_set():
                self._news = trio.Event()
            while self._attempts:
                place, attempts = self._attempts.popitem()
                self._unstored[Place(*place)].add(attempts.tally())
            if self._unstored:
                await write(periods.store, dict(self._unstored))
                self._unstored.clear()
