"""`actors worker --processes N`: keeps N worker processes running.

Each child inherits one end of a socket. Once it is serving, it writes its `Status` there twice a
second. The supervisor writes a byte for each signal, and its death closes the socket, which stops
the child too.

In a container even a single worker runs under a supervisor, which collects the orphans. The worker
could not: it cannot tell an orphan from a child whose exit code a handler is about to ask for.
So does one with `--listen`, whose probes must be answered whatever its handlers do.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

import trio

import actors
from actors.backoff import jitter
from actors.cli.exits import Exit
from actors.cli.probes.status import Status
from actors.cli.worker.logs import log
from actors.cli.worker.orphans import adopts_orphans, next_ended_child
from actors.cli.worker.stopping import HURRIED_TIMEOUT, SIGNALS

_FIRST_DELAY = 0.25
_LONGEST_DELAY = 30.0
# A process that lived this long was not in a crash loop.
_STEADY = 30.0
# Children keep their own deadlines. One that is frozen is killed this much later.
_KILL_MARGIN = 2.0
# The socket ends with its child, unless a process that the child forked has kept it open.
_LAST_WORDS_SECONDS = 1.0


class Supervisor:
    """With `processes=None` it stands in for one worker, and ends when that does."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], processes: int | None
    ) -> None:
        self._count = processes or 1
        self._restarts = processes is not None
        self._command = command
        self._environment = environment
        self._children: dict[trio.Process, trio.socket.SocketType] = {}
        self._statuses: dict[trio.Process, Status] = {}
        # Held until a new child is in `_children`, so that it is never taken for an orphan.
        self._spawning = trio.Lock()
        self._stopping = trio.Event()
        self._started = trio.Event()
        self._timeout = HURRIED_TIMEOUT
        self._code: int = Exit.OK

    def statuses(self) -> list[Status]:
        """The latest of each child that is serving. Any thread may ask."""
        return [] if self._stopping.is_set() else list(self._statuses.copy().values())

    async def run(self) -> int:
        """The exit code, once every child has ended."""
        with trio.open_signal_receiver(*SIGNALS) as signals:
            async with actors.unwrapped_nursery() as background:

                async def pass_on() -> None:
                    async for _ in signals:
                        timeout = HURRIED_TIMEOUT if self._stopping.is_set() else self._timeout
                        background.start_soon(self._kill_after, timeout + _KILL_MARGIN)
                        await self._request_stop()

                background.start_soon(pass_on)
                if adopts_orphans():
                    await background.start(self._act_as_init)
                async with actors.unwrapped_nursery() as keepers:
                    # One goes first, so that a mistake is reported once and not N times.
                    keepers.start_soon(self._keep_one)
                    await self._started.wait()
                    for _ in range(self._count - 1):
                        keepers.start_soon(self._keep_one)
                background.cancel_scope.cancel()
        return self._code

    async def _keep_one(self) -> None:
        delay = _FIRST_DELAY
        while not self._stopping.is_set():
            began = trio.current_time()
            pid, code, was_drained = await self._run_child()
            if was_drained:
                log.info("process %d was drained, and is not replaced", pid)
                self._code = self._exit_code(code) or self._code
                break
            if self._stopping.is_set() or not self._started.is_set() or not self._restarts:
                self._code = self._exit_code(code) or self._code
                self._stopping.set()
                break
            if trio.current_time() - began > _STEADY:
                delay = _FIRST_DELAY
            wait, delay = jitter(delay), min(2 * delay, _LONGEST_DELAY)
            log.warning("process %d %s; starting another in %.1f s", pid, _fate(code), wait)
            with trio.move_on_after(wait):
                await self._stopping.wait()
        self._started.set()

    def _exit_code(self, code: int) -> int:
        """Ours, for a child that ended with `code` and will not be replaced."""
        if code >= 0:
            return code
        if -code in SIGNALS:  # It had not yet set its handlers, and so had no jobs.
            return Exit.OK
        if self._stopping.is_set() or self._restarts:
            return Exit.FORCED
        return 128 - code  # As a shell or a container runtime would report the worker's death.

    async def _run_child(self) -> tuple[int, int, bool]:
        """Its process id, its exit code, and whether it was drained."""
        ours, theirs = trio.socket.socketpair()
        with ours:
            with theirs:
                async with self._spawning:
                    child = await trio.lowlevel.open_process(
                        [*self._command, "--supervisor-fd", str(theirs.fileno())],
                        pass_fds=[theirs.fileno()],
                        stdin=subprocess.DEVNULL if self._restarts else None,
                        env=self._environment,
                    )
                    self._children[child] = ours
            if self._stopping.is_set():
                child.terminate()
            async with actors.unwrapped_nursery() as reading:
                reading.start_soon(self._read_statuses, child, ours)
                code = await child.wait()
                del self._children[child]
                reading.cancel_scope.deadline = trio.current_time() + _LAST_WORDS_SECONDS
        last = self._statuses.pop(child, None)
        return child.pid, code, last is not None and last.was_drained

    async def _read_statuses(self, child: trio.Process, link: trio.socket.SocketType) -> None:
        unfinished = b""
        with contextlib.suppress(ConnectionError):
            while received := await link.recv(65536):
                *lines, unfinished = (unfinished + received).split(b"\n")
                for status in map(Status.from_line, lines):
                    self._statuses[child], self._timeout = status, status.stop_timeout
                    self._started.set()

    async def _act_as_init(self, task_status: trio.TaskStatus[None]) -> None:
        """Collect orphans, and pass on the signals that the kernel would drop for process 1."""
        passed_on = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
        with trio.open_signal_receiver(signal.SIGCHLD, *passed_on) as signals:
            task_status.started()
            async for number in signals:
                if number == signal.SIGCHLD:
                    await self._collect_orphans()
                else:
                    for child in self._children:
                        child.send_signal(number)

    async def _collect_orphans(self) -> None:
        async with self._spawning:
            while pid := next_ended_child():
                if workers := [child for child in self._children if child.pid == pid]:
                    await workers[0].wait()  # This keeps the exit code for `_run_child`.
                else:
                    os.waitpid(pid, 0)

    async def _request_stop(self) -> None:
        self._stopping.set()
        for link in list(self._children.values()):
            with contextlib.suppress(OSError, trio.ClosedResourceError):
                await link.send(b".")

    async def _kill_after(self, seconds: float) -> None:
        await trio.sleep(seconds)
        for child in self._children:
            log.error("process %d missed its deadline; killing it", child.pid)
            child.kill()


def _fate(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"died of signal {-code} ({signal.strsignal(-code)})"
