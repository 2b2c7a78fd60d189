"""One worker process, as its supervisor sees it.

It inherits one end of a socket. It imports the application, and then waits there for the word to
begin. Once it is serving, it writes its `Status` there twice a second. The supervisor writes a byte
for each request to stop, and its death closes the socket, which stops the worker too.
"""

import contextlib
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import trio

import actors
from actors.cli.probes.status import Status
from actors.cli.worker.stopping import BEGIN, STOP

# The socket ends with its process, unless one that it has forked keeps it open.
_LAST_WORDS_SECONDS = 1.0


class Supervised:
    def __init__(self, process: trio.Process, link: trio.socket.SocketType) -> None:
        self.process = process
        self.status: Status | None = None
        """Its latest, once it is serving."""
        self.is_retiring = False
        """Whether it takes no more jobs, and another is to take its place."""
        self.is_out_of_service = trio.Event()
        """Set once it is retiring, or has ended."""
        self._link = link
        self._stop_requests = 0

    @classmethod
    async def start(
        cls, command: Sequence[str], environment: Mapping[str, str], *, shares_input: bool
    ) -> Self:
        ours, theirs = trio.socket.socketpair()
        with theirs:
            process = await trio.lowlevel.open_process(
                [*command, "--supervisor-fd", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=None if shares_input else subprocess.DEVNULL,
                env=environment,
            )
        return cls(process, ours)

    @property
    def fate(self) -> str:
        code = self.process.returncode or 0
        if code >= 0:
            return f"exited with code {code}"
        return f"died of signal {-code} ({signal.strsignal(-code)})"

    def retire(self) -> None:
        self.is_retiring = True
        self.is_out_of_service.set()

    async def begin(self) -> None:
        await self._send(BEGIN)

    async def stop(self, signals: int = 1) -> None:
        """Have it act as on this many signals in all."""
        more, self._stop_requests = signals - self._stop_requests, max(signals, self._stop_requests)
        if more > 0:
            await self._send(STOP * more)

    async def follow(self, on_status: Callable[[Status], None]) -> None:
        """Keep `status` up to date until the process has ended."""
        with self._link:
            async with actors.unwrapped_nursery() as reading:
                reading.start_soon(self._read_statuses, on_status)
                await self.process.wait()
                reading.cancel_scope.deadline = trio.current_time() + _LAST_WORDS_SECONDS
        self.is_out_of_service.set()

    async def _read_statuses(self, on_status: Callable[[Status], None]) -> None:
        unfinished = b""
        with contextlib.suppress(ConnectionError):
            while received := await self._link.recv(65536):
                *lines, unfinished = (unfinished + received).split(b"\n")
                for self.status in map(Status.from_line, lines):
                    on_status(self.status)
                    if self.status.is_retiring:
                        self.retire()

    async def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError, trio.ClosedResourceError):
            await self._link.send(message)
