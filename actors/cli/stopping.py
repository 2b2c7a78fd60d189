"""How a worker process stops: gently, then at once, and by a deadline whatever handlers do."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator

import trio

from actors.cli.exits import Exit
from actors.cli.logs import log

SIGNALS = (signal.SIGTERM, signal.SIGINT)
# Seconds from the second signal to the deadline.
HURRIED_TIMEOUT = 5.0
# How long a forced exit waits for its output to be written.
_FLUSH_TIMEOUT = 1.0


class StoppedEarly(BaseException):
    """A signal came while the module was imported. `SystemExit` would pass for the module's own."""


class Stopper:
    """Counts requests to stop. Deadlines are kept in threads, since a handler may block trio."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._main_thread = threading.get_ident()
        self._level = 0
        self._signals = 0
        self._serving = False
        self._stop = trio.Event()
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None
        self._supervisor: socket.socket | None = None
        for number in SIGNALS:
            signal.signal(number, self._on_signal)

    def follow_supervisor(self, descriptor: int) -> None:
        """Take requests also from this socket to the supervisor."""
        link = self._supervisor = socket.socket(fileno=descriptor)
        link.setblocking(True)
        # A child that held the socket open would hide this process's death from the supervisor.
        link.set_inheritable(False)
        os.register_at_fork(after_in_child=link.close)
        threading.Thread(target=self._listen, args=[link], daemon=True).start()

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
        if self._token is None and self._signals == 1:  # Still importing: nothing to finish.
            raise StoppedEarly

    def _listen(self, supervisor: socket.socket) -> None:
        requests = 0
        with contextlib.suppress(OSError):
            while supervisor.recv(1):
                requests += 1
                self._reach(requests)
                if self._token is None:  # Only a signal to its own thread interrupts an import.
                    signal.pthread_kill(self._main_thread, signal.SIGTERM)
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
    # `os._exit` flushes nothing. Each flush could block, on a full pipe or on a lock that the
    # stuck code holds, so each has a thread of its own.
    deadline = time.monotonic() + _FLUSH_TIMEOUT
    try:
        flushes = [_log_forced_exit, *(each.flush for each in (sys.stdout, sys.stderr) if each)]
        threads = [threading.Thread(target=flush, daemon=True) for flush in flushes]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(deadline - time.monotonic())
    finally:
        os._exit(Exit.FORCED)


def _log_forced_exit() -> None:
    log.error("still not stopped at the deadline; exiting, and leaving running jobs to their lease")
    logging.shutdown()  # The application's handlers may buffer records.
