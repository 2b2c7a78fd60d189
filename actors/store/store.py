"""The store runs operations on a driver: it shares commits, tries again, and publishes effects.

Users' calls go through `read`, `write` and `write_joined`, which try for 30 seconds. A worker's
go through `try_once`, since each of its actors has its own way of carrying on.
"""

import copy
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from actors.model.errors import Contended, StoreAway, StoreError, StoreLost, UpgradeBlocked
from actors.model.records import EventKind
from actors.store.calls import Call, Calls, TryAlone
from actors.store.commit_queue import CommitQueue, Request
from actors.store.concurrency import despite_cancel, unwrapped_nursery
from actors.store.copying import marks
from actors.store.drivers.driver import Committed, Driver, InDoubt
from actors.store.retry import CALLERS_PATIENCE, Patience
from actors.store.schema import job_indexes, migrate
from actors.store.sql.operation import Operation
from actors.store.transaction import Effects, Surprise, Transaction
from actors.store.upgrade import upgrade
from actors.store.wakeups import Wakeup, Wakeups

P = ParamSpec("P")
T = TypeVar("T")

CLOSED = "the client is closed; use it inside its `async with` block"
_MOST_USER_CONNECTIONS = 6
_SHORTEST_TIMEOUT = 1.0
# How long a cancelled caller still waits to learn whether its commit happened.
_SHARER_GRACE, _INQUIRY_GRACE = 2.5, 0.8
# How long after a `Surprise` a statement's rows are waited for, and not assumed by `tx.expect`.
_DISTRUST_SECONDS = 30.0
# Shared by users' calls until their first failure, and never changed.
_UNUSED_PATIENCE = Patience()
# A server is silent once it has left a trivial read unanswered for 1.5 seconds. Those are counted
# in ticks, so that a process too busy to hear the answer waits longer.
_SILENT_TICKS, _TICK_SECONDS = 60, 0.025
_BETWEEN_PROBES = 0.25


class Store:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.clock = driver.clock
        self.wakeups = Wakeups()
        self.wanted_events: Callable[[], Collection[EventKind]] = tuple
        self.on_commit: Callable[[Effects], None] = lambda effects: None
        self.closed = False
        self.has_told_of_loss = False
        """Whether a user's call has raised `StoreLost`."""
        # Where one connection writes at a time, all writes may as well share its commits.
        self._shares_all_commits = not driver.dialect.concurrent
        grace = math.inf if self._shares_all_commits else _SHARER_GRACE  # A file always answers.
        self._commits = CommitQueue(self._commit, grace)
        self._answered_at = -math.inf
        self._outage: StoreAway | None = None  # The latest failure, if no answer has come since.
        self._distrusted_until: dict[str, float] = {}
        self._in_flight = 0
        self._none_in_flight = Wakeup()
        # Workers' calls do not count, so users who wait for locks cannot starve them.
        self._user_connections = trio.Semaphore(_MOST_USER_CONNECTIONS)

    async def read(
        self,
        operation: Callable[Concatenate[Transaction, P], Operation[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        result: T = await self._persist(Call(operation, args, keywords=kwargs), write=False)
        return result

    async def write(
        self,
        operation: Callable[Concatenate[Transaction, P], Operation[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Commit an operation. If this is cancelled, nothing was written."""
        result: T = await self._persist(Call(operation, args, keywords=kwargs), write=True)
        return result

    def write_joined(
        self,
        operation: Callable[..., Operation[list[T]]],
        items: Sequence[Any],
        size: int,
        *args: Any,
    ) -> Awaitable[list[T]]:
        """`write`, for an operation that gives one result for each item, whoever's they are."""
        return self._persist(Call(operation, args, items, size), write=True)

    async def try_once(self, request: Request, *, write: bool = True) -> Any:
        """The request's patience serves only to find out about a commit that is in doubt."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_open()
        if write and self._shares_all_commits:
            try:
                return await self._commits.lead(request)
            except TryAlone:
                pass
        return (await self._commit([request], write=write))[0]

    def follow_next_commit(self, request: Request) -> bool:
        """Have a request run at the end of the next commit of another's, if they are shared."""
        if self._shares_all_commits:
            self._commits.follow(request)
        return self._shares_all_commits

    async def stop_following(self, request: Request) -> Any:
        """The request's result, or None if no commit has taken it or that commit failed."""
        try:
            return request.unwrap() if await self._commits.stop_following(request) else None
        except TryAlone:
            return None

    async def wait_for_silence(self) -> None:
        """Return once the server answers nothing at all. One that is slow to commit still does."""
        if self._shares_all_commits:  # A file always answers.
            await trio.sleep_forever()

        async def probe(answered: trio.CancelScope) -> None:
            with suppress(StoreError):  # A refusal is an answer too.
                request = Request(Call(migrate.read_version, ()), Patience(), CALLERS_PATIENCE)
                await self.try_once(request, write=False)
            answered.cancel()

        while True:
            await trio.sleep(_BETWEEN_PROBES)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(probe, nursery.cancel_scope)
                for _ in range(_SILENT_TICKS):
                    await trio.sleep(_TICK_SECONDS)
                nursery.cancel_scope.cancel()
                return

    async def _persist(self, call: Call, *, write: bool) -> Any:
        """Try a user's call, read or write, until it succeeds or their patience runs out."""
        share = write and (call.items is not None or self._shares_all_commits)
        request = Request(call, _UNUSED_PATIENCE, None, None, self.clock.now())
        failures = 0
        while True:
            if self.closed:
                raise StoreLost(CLOSED)
            try:
                if share:
                    return await self._commits.share(request)
                async with self._user_connections:
                    # Or a long line of calls would each take their turn at a silent server.
                    if self._outage and self._time_left(request) <= 0:
                        raise copy.copy(self._outage)
                    return (await self._commit([request], write=write))[0]
            except TryAlone:
                share = False
            except StoreLost:
                self.has_told_of_loss = True
                raise
            except (StoreAway, Contended) as error:
                if error.in_doubt:
                    raise
                contended = isinstance(error, Contended)
                share, failures = share and not contended, failures + 1
                left = CALLERS_PATIENCE if contended else self._time_left(request)
                deadline = min(request.patience.deadline, trio.current_time() + left)
                request.patience = Patience(deadline)
                await request.patience.back_off(error, failures)

    def _time_left(self, request: Request) -> float:
        """Of a user's patience. A wait in line behind calls that are answered does not count."""
        return max(request.since, self._answered_at) + CALLERS_PATIENCE - self.clock.now()

    @enable_ki_protection
    async def _commit(self, requests: list[Request], *, write: bool = True) -> list[Any]:
        """Run the requests in one transaction, and return the result of each."""
        oldest = requests[0]
        calls = Calls([request.call for request in requests], self.wanted_events() if write else ())
        # A write keeps half of its time for finding out what became of it.
        timeout = oldest.timeout or max(self._time_left(oldest) / (1 + write), _SHORTEST_TIMEOUT)
        self._in_flight += 1
        try:
            committed = await self._transact(calls, oldest, write, timeout)
        except StoreAway as error:
            if not error.in_doubt:
                self._outage = copy.copy(error)  # A copy holds no traceback.
            raise
        finally:
            self._in_flight -= 1
            if self.closed and not self._in_flight:
                self._none_in_flight.notify()
        self._answered_at, self._outage = self.clock.now(), None
        if write:
            author = oldest.author if len(requests) == 1 else None
            self.wakeups.notify_of_own_commit(committed.effects.wakeups, author)
            self.on_commit(committed.effects)
        return calls.results_by_call(committed.result)

    async def _transact(
        self, calls: Calls, oldest: Request, write: bool, timeout: float
    ) -> Committed:
        while True:
            if self._distrusted_until:
                now = self.clock.now()
                calls.distrusted = [x for x, until in self._distrusted_until.items() if until > now]
            try:
                committed = await self.driver.transact(calls, write=write, timeout=timeout)
            except Surprise as surprise:
                self._distrust([surprise.statement])
                continue
            except InDoubt as doubt:
                committed = await self._resolve(doubt, oldest)
            if calls.distrusted:
                self._distrust(committed.effects.surprises)
            return committed

    def _distrust(self, statements: list[str]) -> None:
        for statement in statements:
            self._distrusted_until[statement] = self.clock.now() + _DISTRUST_SECONDS

    async def _resolve(self, doubt: InDoubt, request: Request) -> Committed:
        """The commit, if it happened after all. Raises `doubt` only if there is no telling."""
        patience = request.patience
        if request.timeout is None:
            left = max(self._time_left(request), _SHORTEST_TIMEOUT)
            patience = Patience(trio.current_time() + left)

        def ask() -> Awaitable[Committed | None]:
            left = max(patience.deadline - trio.current_time(), _SHORTEST_TIMEOUT)
            return doubt.find_out(min(left, request.timeout or left))

        try:
            committed = await despite_cancel(lambda: patience.retry(ask), _INQUIRY_GRACE)
        except StoreError as error:
            cause = str(error).removeprefix(f"{self.driver.location}: ")
            doubt.args = (f"{doubt}; could not find out: {cause}",)
            raise doubt from None
        if committed is None:
            raise StoreAway(f"{self.driver.location}: the connection was lost before the commit")
        return committed

    def _check_open(self) -> None:
        if self.closed:
            raise StoreLost(CLOSED)

    @enable_ki_protection
    async def _serve(self) -> None:
        with trio.CancelScope(shield=True):
            await self._commits.serve()
            while self._in_flight:  # The driver must outlive the calls of other tasks too.
                await self._none_in_flight.wait()

    @enable_ki_protection
    async def _relay_wakeups(self, scope: trio.CancelScope) -> None:
        with scope:
            await self.wakeups.wanted.wait()
            await self.driver.relay_wakeups(self.wakeups)


@asynccontextmanager
async def open_store(
    driver: Driver, *, create: bool = True, for_copy: bool = False
) -> AsyncIterator[Store]:
    store = Store(driver)
    relaying = trio.CancelScope(shield=True)
    async with unwrapped_nursery() as nursery:
        try:
            nursery.start_soon(store._serve)
            nursery.start_soon(store._relay_wakeups, relaying)
            version = await store.read(migrate.read_version)
            if version == 0 and not create:
                raise migrate.NoTables.at(driver.location)
            if version < migrate.VERSION:
                await _migrate(store, version)
            if (
                version
                and driver.dialect.concurrent
                and await store.read(job_indexes.can_build_any)
            ):
                await driver.build_indexes()
            if not for_copy:
                await store.read(marks.check_usable, driver.location)
            yield store
        finally:
            store.closed = True
            store._commits.close()
            relaying.cancel()


async def _migrate(store: Store, version: int) -> None:
    try:
        if version:  # First without the upgrade's locks, which would hold those workers up.
            await store.read(migrate.check_no_older_workers)
        await store.write(upgrade)
    except UpgradeBlocked as error:
        raise UpgradeBlocked(f"{store.driver.location}: {error}") from None
    except StoreError as error:
        if version == 0:
            raise
        if isinstance(error, StoreAway | Contended):
            raise type(error)(
                f"{error}; its tables need an upgrade, which waits for other transactions to end"
            ) from None
        raise StoreError(
            f"{error}; its tables need an upgrade, so run `actors migrate` as their owner"
        ) from None
