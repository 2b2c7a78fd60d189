"""The hub: an open store, and everyone who waits for news of it. It belongs to one trio run."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio
from trio.lowlevel import enable_ki_protection

from actors.client import event_log
from actors.client.deaths import LastErrors
from actors.client.followers import Streams, Watches
from actors.client.results import Results
from actors.client.subscriptions import Subscription
from actors.model.records import EventKind
from actors.store.concurrency import unwrapped_nursery
from actors.store.drivers.callers.home import Home
from actors.store.history.recorder import HistoryRecorder
from actors.store.store import Store
from actors.store.transaction import Effects


class Hub:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.token = trio.lowlevel.current_trio_token()
        self.home = Home(store.driver)
        self.results = Results(store)
        self.watches = Watches(store)
        self.streams = Streams(store)
        self.recorder = HistoryRecorder()
        self.last_errors = LastErrors()
        self.subscribers: set[Subscription] = set()
        self._closed = False
        store.wanted_events = self._wanted_events
        store.on_commit = self._publish

    @asynccontextmanager
    @enable_ki_protection
    async def serving(self) -> AsyncIterator[None]:
        """Answer waits for the length of the block, and end those that are left."""
        scopes = []
        async with unwrapped_nursery() as nursery:
            try:
                for serve in (self.results.run, self.watches.run, self.streams.run):
                    scopes.append(scope := trio.CancelScope(shield=True))
                    nursery.start_soon(serve, scope)
                yield
            finally:
                self._closed = True
                for scope in scopes:
                    scope.cancel()
                while self.subscribers:
                    self.subscribers.pop().close()

    async def subscribe(self, subscription: Subscription) -> None:
        if self._closed:
            subscription.close()
        else:
            self.subscribers.add(subscription)

    async def unsubscribe(self, subscription: Subscription) -> None:
        self.subscribers.discard(subscription)
        subscription.close()

    def _wanted_events(self) -> frozenset[EventKind]:
        """Asked as each transaction begins, so it follows logging that is set up at any time."""
        event_log.keep_enabled()
        return event_log.wanted(bool(self.subscribers))

    def _publish(self, effects: Effects) -> None:
        self.results.take_note_of(effects)
        self.watches.take_note_of_commit()
        if effects.events:
            event_log.log(effects.events, self.last_errors)
            for subscription in self.subscribers:
                subscription.deliver(effects.events)
