"""Group commit: whatever gathers while one commit is under way shares the next, and its sync.

A request can `share` the next commit, `lead` one at once if none is under way, or `follow`: join
the next shared commit, should there be one, without causing it.
"""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import trio
from trio.lowlevel import current_task, enable_ki_protection, reschedule, wait_task_rescheduled

from actors.model.errors import StoreAway
from actors.model.work import BATCH_BYTES
from actors.store.calls import Call, TryAlone
from actors.store.retry import Patience
from actors.store.sql.operation import count_fitting
from actors.store.wakeups import Wakeup

_MOST_SHARERS = 2000


@dataclass(slots=True, eq=False)
class Request:
    call: Call
    patience: Patience
    timeout: float | None = None  # For the server's silence. None leaves it to `patience`.
    author: Wakeup | None = None  # A listener that needs no news of this commit.
    since: float = 0.0  # When it was first asked for.
    commit: "_Commit | None" = None  # Set as its transaction begins.
    result: Any = None
    error: Exception | None = None
    waiter: trio.lowlevel.Task | None = None

    def wait(self) -> Awaitable[None]:
        """Sleep until its commit is done. It is no coroutine, since every enqueue comes here."""
        self.waiter = current_task()
        return wait_task_rescheduled(self._stop_waiting)

    def _stop_waiting(self, _: object) -> trio.lowlevel.Abort:
        self.waiter = None
        return trio.lowlevel.Abort.SUCCEEDED

    def unwrap(self) -> Any:
        error, self.error = self.error, None  # Or the traceback would hold itself alive.
        if error:
            try:
                raise error
            finally:
                del error
        return self.result


@dataclass(slots=True)
class _Commit:
    waiting: int  # Callers who still want its answer. With none left, it is cancelled.
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    done: bool = False


class CommitQueue:
    def __init__(
        self, commit: Callable[[list[Request]], Awaitable[list[Any]]], cancel_grace: float
    ) -> None:
        """A caller that is cancelled in mid-commit waits for `cancel_grace` seconds at most."""
        self._commit = commit
        self._cancel_grace = cancel_grace
        self._queue: list[Request] = []
        self._followers: list[Request] = []
        self._work = Wakeup()
        self._busy = self._closed = False

    @enable_ki_protection
    async def share(self, request: Request) -> Any:
        """Commit the request along with others. If this is cancelled, it was not committed."""
        request.commit = None
        self._queue.append(request)
        if len(self._queue) == 1:
            self._work.notify()
        try:
            await request.wait()
        except BaseException as interruption:
            if request.commit is None:
                self._queue.remove(request)
                raise
            request.call.withdrawn = True
            with trio.move_on_after(self._cancel_grace, shield=True):
                if not request.commit.done:
                    await request.wait()
                if isinstance(interruption, trio.Cancelled) and not request.error:
                    return request.result  # Too late to stop it. The next checkpoint will raise.
            request.commit.waiting -= 1
            if not request.commit.waiting:
                request.commit.scope.cancel()
            raise
        return request.unwrap() if request.error else request.result

    @enable_ki_protection
    async def lead(self, request: Request) -> Any:
        """`share`, but an idle queue commits in the calling task, which saves two task switches."""
        if self._busy or self._queue:
            return await self.share(request)
        self._busy = True
        try:
            return (await self._commit([request]))[0]
        finally:
            self._busy = False
            if self._queue or self._closed:
                self._work.notify()

    def follow(self, request: Request) -> None:
        """Add a request to the end of the next shared commit, and then wake its author."""
        self._followers.append(request)

    async def stop_following(self, request: Request) -> bool:
        """Withdraw it, or wait for the commit that has taken it. False if it was withdrawn."""
        if request.commit is None:
            self._followers.remove(request)
            return False
        if not request.commit.done:
            await request.wait()
        return True

    def close(self) -> None:
        self._closed = True
        self._work.notify()

    @enable_ki_protection
    async def serve(self) -> None:
        """Commit until closed, and until nothing is queued."""
        while self._queue or not self._closed:
            if self._busy or not self._queue:
                await self._work.wait()
                continue
            sizes = [request.call.size for request in self._queue[:_MOST_SHARERS]]
            count = count_fitting(sizes, BATCH_BYTES)
            requests, followers = self._queue[:count], self._followers
            self._queue, self._followers = self._queue[count:], []
            self._busy = True
            await self._answer(requests, followers)
            self._busy = False

    async def _answer(self, sharers: list[Request], followers: list[Request]) -> None:
        requests, commit = sharers + followers, _Commit(len(sharers) + len(followers))
        for request in requests:
            request.commit = commit
        try:
            with commit.scope:
                for request, result in zip(requests, await self._commit(requests), strict=True):
                    request.result = result
        except Exception as error:
            concerns_all = len(requests) == 1 or isinstance(error, StoreAway) or _in_doubt(error)
            for request in requests:
                shared = error if concerns_all else TryAlone()
                request.error = shared if len(requests) == 1 else copy.copy(shared)
        commit.done = True
        for request in requests:
            if request.waiter:
                reschedule(request.waiter)
                request.waiter = None
        for follower in followers:
            if follower.author:
                follower.author.wake()


def _in_doubt(error: Exception) -> bool:
    return bool(getattr(error, "in_doubt", False))
