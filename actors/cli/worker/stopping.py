"""How a worker process stops: gently, then at once, and by a deadline whatever handlers do.

A worker that *retires* stops in order to be replaced. Its supervisor starts another beside it.
With no supervisor, the process starts its own command afresh once it has stopped.
"""

import atexit
import contextlib
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator

import trio

import actors
from actors.cli.exits import Exit
from actors.cli.probes.status import STATUS_SECONDS, Status
from actors.cli.worker.logs import log

SIGNALS = (signal.SIGTERM, signal.SIGINT)
# What a supervisor sends.
BEGIN, STOP = b"+", b"."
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
        self._worker: actors.Worker | None = None  # Once it is serving.
        self._was_drained = False
        self._is_retiring = False
        self._may_begin = threading.Event()
        self._start_afresh = _own_command()
        self._turned_at = time.monotonic()
        self._stop = trio.Event()
        self._retire = trio.Event()
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None
        self._supervisor: socket.socket | None = None
        self._reporter = threading.Thread(target=self._keep_sending_status, daemon=True)
        for number in SIGNALS:
            signal.signal(number, self._on_signal)
        atexit.register(self._at_exit)  # The application's own come later, and so run first.

    def follow_supervisor(self, descriptor: int) -> None:
        """Take requests also from this socket to the supervisor."""
        link = self._supervisor = socket.socket(fileno=descriptor)
        link.setblocking(True)
        # A child that held the socket open would hide this process's death from the supervisor.
        link.set_inheritable(False)
        os.register_at_fork(after_in_child=link.close)
        threading.Thread(target=self._listen, args=[link], daemon=True).start()

    def wait_to_begin(self) -> None:
        """A supervisor's spare waits here, with the application imported."""
        if self._supervisor:
            self._may_begin.wait()

    @contextlib.contextmanager
    def cancellable(self) -> Iterator[None]:
        """Cancelled by the second request, or by the first if the worker is still starting."""
        self._token = trio.lowlevel.current_trio_token()
        with self._scope:
            self._apply()
            yield

    async def serve(self, worker: actors.Worker) -> None:
        """Wait for the first request."""
        self._worker = worker
        self.pass_probes()
        if self._was_drained:
            self._reach(1)
        async with actors.unwrapped_nursery() as nursery:
            nursery.start_soon(self._stop_once_retired, worker)
            await self._stop.wait()
            nursery.cancel_scope.cancel()

    def pass_probes(self) -> None:
        """Report to the supervisor from now on. Until there is a worker, that is as ready."""
        self._turned_at = time.monotonic()
        self._send_status()
        if self._supervisor and not self._reporter.is_alive():
            self._reporter.start()

    def is_stopping(self) -> bool:
        return self._level > 0

    def on_drain(self) -> None:
        """Counts as the first signal, and so does a signal that follows it."""
        self._was_drained = True
        if self._worker:  # Otherwise `serve` sees to it, once the set-up function has yielded.
            self._send_status()
            self._reach(1)

    def replace(self, reason: str, waits_for_jobs: bool) -> bool:
        """Retire, with the usual grace or with all the time that running jobs need."""
        is_news = not (self._is_retiring or self._level or self._was_drained)
        if is_news:
            self._is_retiring = True
            self._send_status()
        if self._worker and not waits_for_jobs:
            self._reach(1)
        elif is_news and self._token:
            self._token.run_sync_soon(self._retire.set)
        if is_news:  # Last, since writing a log may block.
            level = logging.INFO if waits_for_jobs else logging.WARNING
            log.log(level, "the worker drains and is replaced, since %s", reason)
        return True

    async def _stop_once_retired(self, worker: actors.Worker) -> None:
        await self._retire.wait()
        worker.stop_claiming()
        await worker.wait_stopped()
        self._reach(1)

    def _take_own_place(self) -> None:
        """Called as the process ends. If it has retired and has no supervisor, it never returns."""
        if self._is_retiring and not (self._supervisor or self._signals or self._was_drained):
            self._start_afresh()

    def _at_exit(self) -> None:
        if self._is_retiring:  # Python would flush these only later.
            logging.shutdown()
            sys.stdout.flush()
            self._take_own_place()

    def _force_exit(self) -> None:
        try:
            _log_forced_exit_and_flush()
            self._take_own_place()
        finally:
            os._exit(Exit.FORCED)

    def _keep_sending_status(self) -> None:
        assert self._token
        with contextlib.suppress(trio.RunFinishedError):
            while True:
                self._token.run_sync_soon(self._note_turn, idempotent=True)
                time.sleep(STATUS_SECONDS)
                self._send_status()

    def _note_turn(self) -> None:
        self._turned_at = time.monotonic()

    def _send_status(self) -> None:
        if self._supervisor:
            worker = self._worker
            status = Status(
                stop_timeout=self.timeout,
                lease=worker.lease if worker else self.timeout,
                is_ready=worker.ready if worker else True,
                was_drained=self._was_drained,
                turned_at=self._turned_at,
                sent_at=time.monotonic(),
                is_retiring=self._is_retiring,
            )
            with contextlib.suppress(OSError):  # A supervisor that is frozen must hold up nothing.
                self._supervisor.send(status.to_line(), socket.MSG_DONTWAIT)

    def _on_signal(self, *_: object) -> None:
        self._signals += 1
        self._reach(self._signals)
        if self._token is None and self._signals == 1:  # Still importing: nothing to finish.
            raise StoppedEarly

    def _listen(self, supervisor: socket.socket) -> None:
        requests = 0
        with contextlib.suppress(OSError):
            while message := supervisor.recv(1):
                if message == BEGIN:
                    self._may_begin.set()
                else:
                    requests += 1
                    self._obey_supervisor(requests)
        log.warning("the supervisor is gone")
        self._obey_supervisor(1)

    def _obey_supervisor(self, level: int) -> None:
        self._reach(level)
        if self._token is None:  # Only a signal to its own thread interrupts an import.
            signal.pthread_kill(self._main_thread, signal.SIGTERM)

    def _reach(self, level: int) -> None:
        # A signal to the whole process group comes twice, directly and through the supervisor.
        # So the two sources are counted apart, and the higher count holds.
        if level <= self._level:
            return
        self._level = level
        timer = threading.Timer(self.timeout if level == 1 else HURRIED_TIMEOUT, self._force_exit)
        timer.daemon = True
        timer.start()
        if self._token:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._apply)

    def _apply(self) -> None:
        if self._level:
            self._stop.set()
            if self._level > 1 or not self._worker:
                self._scope.cancel()


def _own_command() -> Callable[[], None]:
    """A function that turns this process into a new run of its command, as it was started."""
    pid, folder, environment = os.getpid(), os.getcwd(), dict(os.environ)

    def run() -> None:
        if os.getpid() == pid:  # A handler's fork has the same `atexit` functions.
            os.chdir(folder)
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)

    return run


def _log_forced_exit_and_flush() -> None:
    # `os._exit` and `os.execve` flush nothing. Each flush could block, on a full pipe or on a lock
    # that the stuck code holds, so each has a thread of its own.
    deadline = time.monotonic() + _FLUSH_TIMEOUT
    flushes = [_log_forced_exit, *(each.flush for each in (sys.stdout, sys.stderr) if each)]
    threads = [threading.Thread(target=flush, daemon=True) for flush in flushes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())


def _log_forced_exit() -> None:
    log.error("still not stopped at the deadline; exiting, and leaving running jobs to their lease")
    logging.shutdown()  # The application's handlers may buffer records.
