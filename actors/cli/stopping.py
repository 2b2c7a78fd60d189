"""How a worker process stops: gently, then at once, and by a deadline whatever handlers do."""

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator

import trio

from actors.cli.exits import Exit
from actors.cli.logs import log

SIGNALS = (signal.SIGTERM, signal.SIGINT)
# Seconds from the second signal to the deadline.
HURRIED_TIMEOUT = 5.0


class Stopper:
    """Counts requests to stop. Deadlines are kept in threads, since a handler may block trio."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._level = 0
        self._signals = 0
        self._serving = False
        self._stop = trio.Event()
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None
        self._supervisor: socket.socket | None = None
        for number in SIGNALS:
            signal.signal(number, self._on_signal)

    def follow_supervisor(self) -> None:
        """Take requests from standard input, which is a socket to the supervisor."""
        self._supervisor = socket.socket(fileno=os.dup(0))
        self._supervisor.setblocking(True)
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        threading.Thread(target=self._listen, args=[self._supervisor], daemon=True).start()

    @contextlib.contextmanager
    def cancellable(self) -> Iterator[None]:
        """Cancelled by the second request, or by the first if the worker is still starting."""
        self._token = trio.lowlevel.current_trio_token()
        with self._scope:
            self._apply()
            yield

    async def serve(self) -> None:
        """Wait for the first request."""
        self._serving = True
        if self._supervisor:
            with contextlib.suppress(OSError):
                self._supervisor.sendall(str(self.timeout).encode())
        await self._stop.wait()

    def _on_signal(self, *_: object) -> None:
        self._signals += 1
        self._reach(self._signals)
        if self._token is None:  # Still importing: there is nothing to finish.
            sys.exit(Exit.OK)

    def _listen(self, supervisor: socket.socket) -> None:
        requests = 0
        with contextlib.suppress(OSError):
            while supervisor.recv(1):
                requests += 1
                self._reach(requests)
        log.warning("the supervisor is gone")
        self._reach(1)

    def _reach(self, level: int) -> None:
        # A signal to the whole process group comes twice, directly and through the supervisor.
        # So the two sources are counted apart, and the higher count holds.
        if level <= self._level:
            return
        self._level = level
        timer = threading.Timer(self.timeout if level == 1 else HURRIED_TIMEOUT, _force_exit)
        timer.daemon = True
        timer.start()
        if self._token:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._apply)

    def _apply(self) -> None:
        if self._level:
            self._stop.set()
            if self._level > 1 or not self._serving:
                self._scope.cancel()


def _force_exit() -> None:
    # Logging could block on a full pipe, or on a lock that the stuck code holds.
    message = "still not stopped at the deadline; exiting, and leaving running jobs to their lease"
    farewell = threading.Thread(target=log.error, args=[message], daemon=True)
    farewell.start()
    farewell.join(1)
    os._exit(Exit.FORCED)
