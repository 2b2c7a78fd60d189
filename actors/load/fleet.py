"""The worker processes of a run. Each place is kept filled, and none outlives the run."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress

import trio

import actors
from actors.load.record import History, Strike
from actors.load.scenario import Scenario
from actors.load.scratch import Scratch
from actors.load.worker_process import Orders

_COMMAND = [sys.executable, "-P", "-c", "from actors.load.worker_process import main; main()"]
_START_SECONDS = 60
_MOST_EXITS = 20  # Unasked and in a row. Starting more would only burn the CPU until time ran out.


class LoadError(actors.ActorsError):
    """A load test could not be run."""


class Place:
    """One worker, through all the processes that stand in for it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.process_number = 0
        self.process: trio.Process | None = None
        self.serving = trio.Event()
        self.strike: Strike | None = None
        self.downtime = 0.0

    def send(self, signum: int) -> None:
        """Signal the whole group, so that a task's own subprocesses share the worker's fate."""
        if self.process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signum)


class Fleet:
    def __init__(self, scenario: Scenario, scratch: Scratch, history: History) -> None:
        self._scenario = scenario
        self._scratch = scratch
        self._history = history
        self._numbers = itertools.count(1)
        self._closing = False
        self.places = [Place(n + 1) for n in range(len(scenario.slots))]
        self.exits: list[str] = []

    async def start(self, nursery: trio.Nursery) -> None:
        """Return once every worker serves. Cancelling the nursery kills them all."""
        for place in self.places:
            nursery.start_soon(self._keep_filled, place)
        for place in self.places:
            with trio.move_on_after(_START_SECONDS) as waiting:
                await place.serving.wait()
            if waiting.cancelled_caught:
                raise LoadError(f"worker {place.number} did not start; {self._last_words(place)}")

    async def finish(self) -> None:
        """Let idle workers write their last entries and leave."""
        self._closing = True
        serving = [place for place in self.places if place.serving.is_set()]
        for place in serving:
            place.send(signal.SIGTERM)
        with trio.move_on_after(5):
            for place in serving:
                if place.process:
                    await place.process.wait()

    async def _keep_filled(self, place: Place) -> None:
        first, exits = True, 0
        while not self._closing:
            ending = await self._run_process(place)
            if self._closing:
                return
            served = place.serving.is_set()
            if not served or not place.strike or place.strike.kind == "stop":
                exits += 1
                if (first and not served) or exits == _MOST_EXITS:
                    raise LoadError(ending)
                self.exits.append(ending)
                place.strike = Strike("exit", time.monotonic(), process=place.process_number)
                place.downtime = 0.0
                self._history.strikes.append(place.strike)
            else:
                exits = 0
            first, place.serving = False, trio.Event()
            await trio.sleep(place.downtime)

    async def _run_process(self, place: Place) -> str:
        """Returns how the process ended, in words."""
        scratch = self._scratch
        number = place.process_number = next(self._numbers)
        self._history.workers[number] = place.number
        options = self._scenario.slots[place.number - 1]
        orders = Orders(
            self._scenario, options, scratch.url, scratch.schema, scratch.directory, number
        )
        # Shielded, since a cancel in mid-spawn would leave a process that nobody holds.
        with (
            (scratch.directory / f"{number}.log").open("wb") as log,
            trio.CancelScope(shield=True),
        ):
            process = place.process = await trio.lowlevel.open_process(
                _COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, process_group=0
            )
        assert process.stdin and process.stdout
        try:
            with suppress(trio.BrokenResourceError):
                await process.stdin.send_all(pickle.dumps(orders))
            if await process.stdout.receive_some(1):
                if place.strike:
                    place.strike.end, place.strike = time.monotonic(), None
                place.serving.set()
            status = await process.wait()
            cause = "it raised nothing; --keep keeps its log"
            with suppress(FileNotFoundError):
                cause = orders.error_path.read_text("utf-8", "replace")
            return f"worker {place.number} exited with status {status}: {cause}"
        finally:
            place.send(signal.SIGKILL)
            place.process = None
            with trio.CancelScope(shield=True):
                await process.wait()
                await process.stdin.aclose()
                await process.stdout.aclose()

    def _last_words(self, place: Place) -> str:
        log = self._scratch.directory / f"{place.process_number}.log"
        lines = log.read_text(errors="replace").strip().splitlines()
        return f"its log ends: {actors.printable(lines[-1][:500])}" if lines else "its log is empty"
