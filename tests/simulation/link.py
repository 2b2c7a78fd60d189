"""The way from a simulated process to the database, which fails on cue."""

import trio
import trio.testing

from actors.model.errors import StoreAway
from actors.store.claim.request import ClaimRequest
from actors.store.clock import Clock
from actors.store.drivers.driver import InDoubt, Presence
from actors.store.drivers.sqlite.connection import DIALECT, executor
from actors.store.transaction import Transaction


class Link:
    """One process's way to the shared database."""

    dialect, location, identity, commits = DIALECT, "simulation", "simulation", 0

    def __init__(self, world):
        self.world = world
        self.clock = Clock()
        self.presence = Presence()
        self.away_until = 0.0

    async def transact(self, work, *, write, timeout):
        with trio.CancelScope(shield=True):
            await trio.sleep(self.world.random.choice([0, 0, 0.001, 0.02]))
        return self.transact_now(work, write=write)

    def transact_now(self, work, timeout=None, *, write=True):
        world = self.world
        world.calls += 1
        fault = world.faults.get(world.calls) if world.is_stormy() else None
        if fault == "before" or trio.current_time() < self.away_until:
            raise StoreAway("the connection failed")
        if fault == "lost commit" and write:
            raise self.doubt(None)
        if fault == "rolled back" and write:
            self.run_and_roll_back(work)
        committed = world.database.transact_now(work, write=write)
        if write:
            world.check()
            self.announce(committed.effects.wakeups)
            if fault == "after":
                raise self.doubt(committed)
        return committed

    def run_and_roll_back(self, work):
        """An operation that is run again must not be able to tell, but by a worker's outlook."""
        connection = self.world.database.connection
        tries = []
        for _ in range(2):
            tx, queries = Transaction(DIALECT, self.world.database.now()), []

            def execute(query, queries=queries):
                queries.append(DIALECT.translate(query))
                return executor(connection)(query)

            connection.execute("BEGIN")
            try:
                tx.run(work(tx), execute)
            finally:
                connection.execute("ROLLBACK")
            tries.append(queries)
        arguments = [each for call in getattr(work, "calls", ()) for each in call.arguments]
        if not any(isinstance(each, ClaimRequest) for each in arguments):
            assert tries[0] == tries[1], "an operation changed something outside its transaction"

    def doubt(self, committed):
        async def find_out(timeout):
            await trio.sleep(0.01)
            if trio.current_time() < self.away_until:
                raise StoreAway("the connection failed")
            for result in committed.result if committed else ():
                if getattr(result, "claims", None):  # They came in the reply that was lost.
                    result.claims, result.reply_lost = [], True
            return committed

        doubt = InDoubt("the connection failed during the commit")
        doubt.find_out = find_out
        return doubt

    def announce(self, topics):
        for store in self.world.stores:
            if store.driver is not self and self.world.random.random() < 0.7:
                store.wakeups.notify(sorted(topics))

    async def repeat_apart(self, step):
        while True:
            await trio.sleep(step(self.transact_now))

    async def relay_wakeups(self, wakeups):
        pass
