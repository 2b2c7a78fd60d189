"""One worker process of a run: a plain worker, with middleware that keeps the record.

Its orders come on standard input, which keeps the database's password out of `ps`.
"""

import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import trio

import actors
from actors.load.payments import Payments
from actors.load.record import PHASES, Kind, Recorder, entry, open_recorder
from actors.load.scenario import Scenario, Workers
from actors.load.workload import Workload
from actors.ops.tracebacks import located

_ENDINGS = {actors.EventKind.COMPLETED, actors.EventKind.DEAD, actors.EventKind.CANCELLED}
_TICK = 0.05


class Orders(NamedTuple):
    scenario: Scenario
    options: Workers
    url: str
    schema: str | None
    directory: Path
    process: int

    @property
    def error_path(self) -> Path:
        """Where the process leaves the error that ended it, apart from all that it logs."""
        return self.directory / f"{self.process}.error"


def main() -> None:
    orders: Orders = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_die_with_runner, daemon=True).start()
    ready = os.dup(1)
    os.dup2(2, 1)  # What the user's tasks print goes to the log.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        with open_recorder(orders.directory, orders.process) as recorder:
            trio.run(_serve, orders, recorder, ready)
    except BaseException as error:
        orders.error_path.write_text(actors.printable(located(error)), "utf-8")
        raise


def _die_with_runner() -> None:
    os.read(0, 1)  # The pipe closes however the runner ends.
    os.killpg(0, signal.SIGKILL)


async def _serve(orders: Orders, recorder: Recorder, ready: int) -> None:
    scenario, workload = orders.scenario, Workload(orders.scenario)
    options: dict[str, Any] = {k: v for k, v in asdict(orders.options).items() if v is not None}
    del options["count"]
    async with AsyncExitStack() as stack:
        signals = stack.enter_context(trio.open_signal_receiver(signal.SIGTERM))
        if "state" in options:
            opener = scenario.resolve("state", options["state"])
            options["state"] = await stack.enter_async_context(opener())
        ours = workload, recorder, Payments(orders.url, orders.schema)
        options["state"] = [*options.get("state", ()), *ours]
        client = await _connect(stack, orders)
        events = await stack.enter_async_context(client.events(buffer=1_000_000))
        nursery = await stack.enter_async_context(actors.unwrapped_nursery())
        nursery.start_soon(record_endings, events, recorder)
        nursery.start_soon(_watch_self, recorder)
        async with actors.open_worker(
            client,
            workload.served,
            queue_policies=scenario.queues,
            middleware=[_recording(recorder)],
            **options,
        ):
            os.write(ready, b"!")
            await anext(signals)
        nursery.cancel_scope.cancel()


async def _connect(stack: AsyncExitStack, orders: Orders) -> actors.Client:
    """A replacement may start in the middle of an outage."""
    while True:
        try:
            opening = actors.open_client(orders.url, schema=orders.schema)
            return await stack.enter_async_context(opening)
        except actors.StoreError as error:
            logging.warning("cannot open the store yet: %s", error)
            await trio.sleep(0.2)


def _recording(recorder: Recorder) -> Callable[..., Awaitable[None]]:
    async def record(job: actors.JobContext, call_next: Callable[[], Awaitable[object]]) -> None:
        lane = recorder.lane(job.task, job.queue, job.key)
        start, phase = time.monotonic(), PHASES[job.phase]
        jobs: list[tuple[int, actors.BatchedJob | actors.JobContext]]
        jobs = [*enumerate(job.batch, 1)] or [(0, job)]
        recorder.append(
            b"".join(
                entry(Kind.STARTED, x.id, start, x.parent_id or 0, place, lane, phase, x.attempt)
                for place, x in jobs
            )
        )
        outcome = Kind.FAILED
        try:
            await call_next()
            outcome = Kind.RETURNED
        except trio.Cancelled:
            outcome = Kind.INTERRUPTED
            raise
        except actors.Suspended:
            outcome = Kind.SUSPENDED
            raise
        finally:
            end = time.monotonic()
            recorder.append(b"".join(entry(outcome, x.id, end, 0, start) for _, x in jobs))

    return record


async def record_endings(events: Any, recorder: Recorder) -> None:
    """Note each outcome that a client commits, with one write for all that have arrived."""
    async for first in events:
        batch = [first]
        with suppress(trio.WouldBlock):
            while True:
                batch.append(events.receive_nowait())
        now = time.monotonic()
        ended = (entry(Kind.ENDED, event.job_id, now) for event in batch if event.kind in _ENDINGS)
        recorder.append(b"".join(ended))


async def _watch_self(recorder: Recorder) -> None:
    """Note stalls, which can cost a lease as surely as a fault can, and the peak memory."""
    measured = 0.0
    try:
        while True:
            before = time.monotonic()
            if before - measured > 0.5:
                measured = before
                recorder.append(entry(Kind.MEMORY, 0, before, value=_peak_memory()))
            await trio.sleep(_TICK)
            if (after := time.monotonic()) - before > 2 * _TICK:
                recorder.append(entry(Kind.STALL, 0, before, value=after))
    finally:
        recorder.append(entry(Kind.MEMORY, 0, time.monotonic(), value=_peak_memory()))


def _peak_memory() -> int:
    if sys.platform == "linux":  # There, ru_maxrss starts from the size of the parent.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    import resource  # Only Unix has it, and scenarios and reports can be read anywhere.

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
