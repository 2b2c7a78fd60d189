"""Running operations: sharing commits, trying again, and publishing what was committed."""

import copy
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import outcome
import trio
from trio.lowlevel import Abort, current_task, enable_ki_protection, wait_task_rescheduled

from actors.backoff import full_jitter
from actors.model.errors import Contended, InDoubt, StoreAway, StoreError
from actors.model.records import EventKind
from actors.nurseries import unwrapped_nursery
from actors.store.drivers.driver import Driver
from actors.store.schema import migrate
from actors.store.sql.dialects import Operation
from actors.store.transaction import Transaction
from actors.store.wakeups import Wakeup, Wakeups

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")

CLOSED = "the client is closed; use it inside its `async with` block"
PATIENCE = 30.0
"""How long a user's call goes on trying while the database is away or its rows are locked."""
REPLY_TIMEOUT = 30.0
_MOST_SHARERS = 2000
_MOST_USER_CONNECTIONS = 6


@dataclass(slots=True, eq=False)
class _Request:
    operation: Callable[..., Operation[Any]]
    arguments: tuple[Any, ...]
    items: Sequence[Any] | None = None  # Joined with those of like requests into one call.
    write: bool = True
    timeout: float = REPLY_TIMEOUT
    task: Any = None  # Who waits for it.
    queue: "list[_Request] | None" = None  # Where it waits, until its transaction begins.

    def withdraw(self, _: object) -> Abort:
        if self.queue is None:
            return Abort.FAILED
        self.queue.remove(self)
        return Abort.SUCCEEDED


class _TryAlone(Exception):
    """A shared transaction failed, and it is not known for whose sake."""


class Store:
    def __init__(self, driver: Driver, *, solitary: bool = False) -> None:
        self.driver = driver
        self.wakeups = Wakeups()
        self.solitary = solitary
        """Whether no other process can reach the data, so that nothing needs polling."""
        self.shares_commits = not driver.dialect.concurrent
        """Whether all writes go through one queue, and not only those that can be merged."""
        self.wanted_events: Callable[[], Collection[EventKind]] = tuple
        self.on_commit: Callable[[Transaction], None] = lambda tx: None
        self._queue: list[_Request] = []
        self._riders: list[_Request] = []
        self._queued = Wakeup()
        self.closed = False
        self._in_flight = 0
        self._landed = Wakeup()
        # Workers' calls do not count, so users who wait for locks cannot starve a heartbeat.
        self._user_calls = trio.Semaphore(_MOST_USER_CONNECTIONS)

    def every(self, seconds: float) -> float:
        """How long to wait before looking again for what a wakeup may have missed."""
        return math.inf if self.solitary else seconds

    async def pace(self, seconds: float) -> None:
        """Let wakeups from a busy cluster gather before acting on them again."""
        await trio.sleep(0 if self.solitary else seconds)

    async def read(
        self,
        operation: Callable[Concatenate[Transaction, P], Operation[T]],
        *args: P.args,
        **_: P.kwargs,
    ) -> T:
        result: T = await self._persist(_Request(operation, args, write=False))
        return result

    async def write(
        self,
        operation: Callable[Concatenate[Transaction, P], Operation[T]],
        *args: P.args,
        **_: P.kwargs,
    ) -> T:
        """Commit an operation. If this is cancelled, nothing was written."""
        result: T = await self._persist(_Request(operation, args))
        return result

    def write_merged(
        self, operation: Callable[..., Operation[list[T]]], items: Sequence[Item], *args: Any
    ) -> Awaitable[list[T]]:
        """`write`, for an operation that gives one result for each item, whoever's they are."""
        return self._persist(_Request(operation, args, items))

    async def try_once(
        self,
        operation: Callable[..., Operation[T]],
        *args: Any,
        write: bool = True,
        timeout: float = REPLY_TIMEOUT,
    ) -> T:
        """For the runtime, whose actors each have their own way of carrying on."""
        await trio.lowlevel.checkpoint_if_cancelled()
        request = _Request(operation, args, None, write, timeout)
        result: T
        if write and self.shares_commits:
            try:
                result = await self._share(request, self._queue)
                return result
            except _TryAlone:
                pass
        [result] = await self._run([request])
        return result

    async def ride(self, operation: Callable[..., Operation[T]], *args: Any) -> T | None:
        """Wait to run at the end of the next shared commit. None if that commit failed."""
        try:
            result: T = await self._share(_Request(operation, args), self._riders)
        except _TryAlone:
            return None
        return result

    async def _persist(self, request: _Request) -> Any:
        share = request.write and (request.items is not None or self.shares_commits)
        failures, deadline = 0, math.inf
        while True:
            try:
                if share:
                    return await self._share(request, self._queue)
                async with self._user_calls:
                    # A server can keep a read waiting, and nothing is lost by cancelling one.
                    shield = request.write or self.shares_commits
                    return (await self._run([request], shield=shield))[0]
            except _TryAlone:
                share = False
            except (StoreAway, Contended) as error:
                failures, deadline = failures + 1, min(deadline, trio.current_time() + PATIENCE)
                if error.in_doubt or trio.current_time() > deadline:
                    raise
                share = share and not isinstance(error, Contended)
                await trio.sleep(full_jitter(failures, 0.005, 0.5))

    @enable_ki_protection
    async def _share(self, request: _Request, queue: list[_Request]) -> Any:
        self._check_open()
        request.task, request.queue = current_task(), queue
        queue.append(request)
        if len(self._queue) == 1:
            self._queued.ring()
        return await wait_task_rescheduled(request.withdraw)

    @enable_ki_protection
    async def _commit_shared(self) -> None:
        """Whatever gathers while one commit is under way shares the next."""
        with trio.CancelScope(shield=True):
            while self._queue or not self.closed:
                if not self._queue:
                    await self._queued.wait(math.inf)
                batch = self._queue[:_MOST_SHARERS]
                del self._queue[:_MOST_SHARERS]
                if batch:
                    batch += self._riders
                    self._riders.clear()
                    await self._answer(batch)
            while self._in_flight:  # The driver must outlive the calls of other tasks too.
                await self._landed.wait(math.inf)

    async def _answer(self, batch: list[_Request]) -> None:
        for request in batch:
            request.queue = None
        replies: list[outcome.Outcome[Any]]
        try:
            replies = [outcome.Value(result) for result in await self._run(batch)]
        except Exception as error:
            if len(batch) == 1:
                replies = [outcome.Error(error)]
            else:
                shared = error if isinstance(error, StoreAway) else _TryAlone()
                replies = [outcome.Error(copy.copy(shared)) for _ in batch]
        for request, reply in zip(batch, replies, strict=True):
            trio.lowlevel.reschedule(request.task, reply)

    @enable_ki_protection
    async def _run(self, requests: list[_Request], *, shield: bool = True) -> list[Any]:
        self._check_open()
        wanted, write = self.wanted_events(), requests[0].write
        opened: list[Transaction] = []

        def work(tx: Transaction) -> Operation[list[Any]]:
            opened.append(tx)
            tx.wanted = wanted
            results: list[Any] = []
            for merged, run in itertools.groupby(requests, _merge_key):
                if merged:
                    results += yield from _run_merged(tx, list(run))
                else:
                    for request in run:
                        results.append((yield from request.operation(tx, *request.arguments)))
            yield from tx.write_counts()
            return results

        self._in_flight += 1
        try:
            with trio.CancelScope(shield=shield):
                results = await self.driver.transact(work, write=write, timeout=requests[0].timeout)
        except InDoubt as error:
            error.transaction = opened[0] if opened else None
            raise
        finally:
            self._in_flight -= 1
            if self.closed:
                self._landed.ring()
        if write:
            self.publish(opened[0])
        return results

    def publish(self, tx: Transaction) -> None:
        if tx.wakeups:
            self.wakeups.ring(tx.wakeups)
            self.driver.announce(tx.wakeups)
        self.on_commit(tx)

    def _check_open(self) -> None:
        if self.closed:
            raise StoreError(CLOSED)

    @enable_ki_protection
    async def _relay_wakeups(self, scope: trio.CancelScope) -> None:
        with scope:
            await self.wakeups.wanted.wait()
            await self.driver.relay_wakeups(self.wakeups)


def _merge_key(request: _Request) -> Any:
    return request.items is not None and (request.operation, request.arguments)


def _run_merged(tx: Transaction, requests: list[_Request]) -> Operation[list[list[Any]]]:
    first = requests[0]
    items = [item for request in requests for item in request.items or ()]
    results = yield from first.operation(tx, items, *first.arguments)
    ends = itertools.accumulate([len(request.items or ()) for request in requests], initial=0)
    return [results[start:end] for start, end in itertools.pairwise(ends)]


@asynccontextmanager
async def open_store(
    driver: Driver, *, create: bool = True, solitary: bool = False
) -> AsyncIterator[Store]:
    store = Store(driver, solitary=solitary)
    relaying = trio.CancelScope(shield=True)
    async with unwrapped_nursery() as nursery:
        try:
            nursery.start_soon(store._commit_shared)
            nursery.start_soon(store._relay_wakeups, relaying)
            version = await store.read(migrate.read_version)
            if version == 0 and not create:
                raise StoreError(f"{driver.location}: {migrate.NO_TABLES}")
            if version < migrate.VERSION:
                await store.write(migrate.migrate)
            yield store
        finally:
            store.closed = True
            store._queued.ring()
            relaying.cancel()
