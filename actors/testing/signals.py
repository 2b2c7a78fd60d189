"""Delivering the signals that a test has given `run_job`."""

from collections.abc import Iterable
from typing import Any

from actors.client.client import Client
from actors.client.job import make_signal
from actors.model import validation
from actors.model.steps import signals_of
from actors.store.sql.operation import Operation
from actors.store.transaction import Effects, Transaction
from actors.store.wakeups import Wakeup
from actors.store.workflows import signals

_OPEN_RECEIVES = """
    SELECT job_id, name FROM actors_steps
    WHERE kind = 'receive' AND (state = 'open' OR state = 'awaited')
        AND (SELECT finished_at IS NULL FROM actors_jobs WHERE id = job_id)
    ORDER BY job_id, ordinal"""
_UNREAD = "SELECT job_id, name FROM actors_signals WHERE taken = 0"


class Signals:
    """Each goes to the next receive that waits for its name, in any job."""

    def __init__(self, client: Client, given: Iterable[tuple[str, Any]]) -> None:
        self._client = client
        self._left: list[signals.Signal] = []
        for each in given:
            if not (isinstance(each, tuple | list) and len(each) == 2):
                validation.refuse("signals", given, 'give pairs, as in [("approval", True)]')
            self._left.append(make_signal(client._codec, 0, *each, None))

    async def keep_delivering(self) -> None:
        """A run that has other work to do waits without any event to say so."""
        store, committed = self._client._store, Wakeup()
        publish = store.on_commit

        def on_commit(effects: Effects) -> None:
            publish(effects)
            committed.notify()

        store.on_commit = on_commit
        while self._left:
            await committed.wait()
            if await self._client._store.read(self.find_due):
                due = await store.write(self._deliver)
                self._left = [x for place, x in enumerate(self._left) if place not in due]

    def _deliver(self, tx: Transaction) -> Operation[dict[int, int]]:
        due = yield from self.find_due(tx)
        yield from signals.send(tx, [self._left[n]._replace(job_id=job) for n, job in due.items()])
        return due

    def find_due(self, tx: Transaction) -> Operation[dict[int, int]]:
        """For the place of the first signal that a job waits for, that job."""
        unread = set((yield _UNREAD, {}))
        waits = [(job, signals_of(name)) for job, name in (yield _OPEN_RECEIVES, {})]
        unanswered = [(job, x) for job, x in waits if unread.isdisjoint((job, n) for n in x)]
        for place, signal in enumerate(self._left):
            for job, names in unanswered:
                if signal.name in names:
                    return {place: job}
        return {}
