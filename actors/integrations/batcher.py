"""Gathers items in memory and sends them in batches."""

import inspect
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any, Generic, TypeVar

import trio

import actors
from actors.backoff import jitter
from actors.integrations import seconds

__all__ = ["RETRY", "Batcher", "open_batcher"]

T = TypeVar("T")

logger = logging.getLogger("actors")

# Short caps, because the buffer fills while a batch waits.
RETRY = actors.Retry(attempts=5, base=0.5, cap=5.0, retry_after_cap=5.0)


class Batcher(Generic[T]):
    """Made by `open_batcher`. `sent` and `dropped` count items."""

    def __init__(
        self,
        send: Callable[[list[T]], Awaitable[object]],
        max_size: int,
        max_wait: float,
        retry: actors.Retry,
        buffer: int,
    ) -> None:
        self.sent = 0
        self.dropped = 0
        self._send = send
        self._max_size = max_size
        self._max_wait = max_wait
        self._retry = retry
        self._inlet, self._outlet = trio.open_memory_channel[tuple[float, T]](buffer)
        self._batch: list[T] = []
        self._finished = trio.Event()

    async def add(self, item: T) -> None:
        """Waits while the buffer is full. If cancelled, the item was not added."""
        await self._inlet.send((trio.current_time(), item))

    def add_nowait(self, item: T) -> None:
        """Raises `trio.WouldBlock` if the buffer is full."""
        self._inlet.send_nowait((trio.current_time(), item))

    async def _serve(self, scope: trio.CancelScope) -> None:
        with scope:
            async for added_at, item in self._outlet:
                self._batch.append(item)
                await self._gather(added_at + jitter(self._max_wait))
                await self._flush()
                self._batch.clear()
        if unsent := len(self._batch) + self._outlet.statistics().current_buffer_used:
            self._drop(unsent, "the batcher's grace ran out")
        self._finished.set()

    async def _gather(self, deadline: float) -> None:
        with trio.move_on_at(deadline), suppress(trio.EndOfChannel):
            while len(self._batch) < self._max_size:
                # What is already buffered joins the batch even when the deadline has passed.
                try:
                    _, item = self._outlet.receive_nowait()
                except trio.WouldBlock:
                    _, item = await self._outlet.receive()
                self._batch.append(item)

    async def _flush(self) -> None:
        for attempt in itertools.count(1):
            try:
                sending = self._send(self._batch.copy())
                if not inspect.isawaitable(sending):
                    break
                await sending
            except Exception as error:
                hopeless = isinstance(error, actors.GiveUp) or not self._retry.covers(error)
                if hopeless or attempt >= self._retry.attempts:
                    cause = error.__cause__ or error
                    why = f"attempt {attempt} failed with {type(cause).__name__}: {cause}"
                    return self._drop(len(self._batch), why)
                floor = error.seconds() if isinstance(error, actors.RetryAfter) else None
                await trio.sleep(self._retry.delay(attempt, floor))
            else:
                self.sent += len(self._batch)
                return
        raise actors.ConfigError(
            f"send={self._send!r} is not valid: a lambda must return a coroutine; "
            "for one that blocks, write a def, which runs in a thread"
        )

    def _drop(self, count: int, why: str) -> None:
        self.dropped += count
        logger.error("dropped %d unsent item(s): %s", count, actors.printable(why))


@asynccontextmanager
async def open_batcher(
    send: Callable[[list[T]], object],
    *,
    max_size: int,
    max_wait: float | timedelta = 5.0,
    retry: actors.Retry = RETRY,
    buffer: int | None = None,
    grace: float | timedelta = 10.0,
) -> AsyncIterator[Batcher[T]]:
    """Call `send(items)` at `max_size` items, or `max_wait` (±20%) after the first one.

    A plain `def` runs in a thread.

    Batches go one at a time, in order. `send` may raise `RetryAfter` or `GiveUp`. A batch that
    runs out of attempts is logged and dropped. `buffer` items (ten batches by default) can wait
    behind the current batch. Leaving the block sends everything; if the block raises or is
    cancelled, that gets `grace`, and what is left is logged and dropped.
    """
    if not callable(send):
        raise actors.ConfigError(f"send={send!r} is not valid: give a function")
    if not isinstance(retry, actors.Retry):
        raise actors.ConfigError(f"retry={retry!r} is not valid: give an actors.Retry(...)")
    _check_size("max_size", max_size)
    buffer = 10 * max_size if buffer is None else buffer
    _check_size("buffer", buffer)
    grace = seconds("grace", grace)
    batcher = Batcher(_as_async(send), max_size, seconds("max_wait", max_wait), retry, buffer)
    scope = trio.CancelScope(shield=True)
    async with actors.unwrapped_nursery() as nursery:
        nursery.start_soon(batcher._serve, scope)
        try:
            with batcher._inlet:
                yield batcher
            await batcher._finished.wait()
        finally:
            scope.relative_deadline = grace


def _as_async(send: Callable[[list[T]], Any]) -> Callable[[list[T]], Awaitable[object]]:
    is_async = any(map(inspect.iscoroutinefunction, (inspect.unwrap(send), type(send).__call__)))
    # A lambda cannot be async, so one that returns a coroutine is the usual way to write that.
    if is_async or getattr(send, "__name__", None) == "<lambda>":
        return send

    async def in_a_thread(items: list[T]) -> None:
        # A thread that outlasts the grace is left to finish by itself.
        returned = await trio.to_thread.run_sync(lambda: [send(items)], abandon_on_cancel=True)
        # A plain def may return a coroutine too. The list gets it past trio, which refuses one.
        if inspect.isawaitable(returned[0]):
            await returned[0]

    return in_a_thread


def _check_size(option: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        rule = "it must be a whole number, at least 1"
        raise actors.ConfigError(f"{option}={value!r} is not valid: {rule}")
