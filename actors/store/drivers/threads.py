"""Loops that run in threads of their own, so that a busy event loop does not hold them up."""

import threading
from collections.abc import Callable

import trio


async def repeat_in_thread(
    name: str, step: Callable[[], float], on_stop: Callable[[], bool] = lambda: True
) -> None:
    """Call `step` until cancelled, resting for the seconds that it returns.

    A cancel calls `on_stop`, which may cut short the step that is under way, and says whether
    to wait for that step.
    """
    running, resting, stopped = threading.Lock(), threading.Lock(), False
    resting.acquire()  # A bare lock wakes for a fraction of what an event takes.

    def repeat() -> None:
        while True:
            with running:
                if stopped:
                    return
                rest = step()
            resting.acquire(timeout=rest)

    # Handlers may be using all of trio's default threads.
    limiter = trio.CapacityLimiter(2)
    try:
        await trio.to_thread.run_sync(
            repeat, thread_name=name, abandon_on_cancel=True, limiter=limiter
        )
    finally:
        stopped = True
        resting.release()
        if on_stop():
            if not running.acquire(blocking=False):
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(running.acquire, limiter=limiter)
            running.release()
