"""A process that renews a worker's lease while busy threads keep its heartbeat from the GIL.

Beside 300 threads that compute, a turn at the GIL comes every second or two, and a heartbeat needs
twenty. A pulse needs one: it is a line written to this process, which answers it with a renewal.
A worker that is frozen or dead sends no pulses, and so still loses its lease.
"""

import contextlib
import functools
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol, runtime_checkable

from actors.model.errors import StoreError
from actors.store.batch import Batch, Call
from actors.store.drivers.driver import Transact
from actors.store.drivers.subprocesses import end_process, start_python
from actors.store.sql.operation import Operation, reads_clock_itself, repeatable
from actors.store.transaction import Transaction

logger = logging.getLogger("actors")

# The GIL goes to any one of those who wait for it. A lone thread can be passed over for a lease.
_PULSING_THREADS = 8

_KEEP_LEASE = "UPDATE actors_workers SET heartbeat_at = {now} WHERE id = :id AND lease > 0"

# Most workers never send a pulse. Until the first, the process is a bare interpreter.
_PROGRAM = """
if sys.stdin.buffer.peek():
    from actors.store.pacemaker import serve_as_pacemaker
    serve_as_pacemaker(*pickle.loads(argument))
"""


@runtime_checkable
class Reachable(Protocol):
    """A driver whose database other processes can reach."""

    @property
    def connect_elsewhere(self) -> Callable[[], Transact]:
        """Can be pickled, and called in another process."""


class Pacemaker:
    def __init__(
        self, driver: Reachable, beat: float, timeout: float, in_need: Callable[[], int | None]
    ) -> None:
        """`in_need` gives the worker's id while its lease should be renewed for it."""
        self._setup = pickle.dumps((driver.connect_elsewhere, beat, timeout))
        self._beat = beat
        self._in_need = in_need
        self._process: subprocess.Popen[bytes] | None = None
        self._threads: list[threading.Thread] = []
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self.was_started = False

    def start(self) -> None:
        """Any thread may call this, and only the first call counts."""
        if os.getpid() != self._pid:  # A forked child must not keep its parent's lease.
            return
        with self._lock:
            if self.was_started or self._stopped.is_set():
                return
            self.was_started = True
            try:
                self._process = start_python(_PROGRAM, self._setup)
                for _ in range(_PULSING_THREADS):
                    thread = threading.Thread(target=self._pulse, name="actors-pulse", daemon=True)
                    thread.start()
                    self._threads.append(thread)
            except (OSError, RuntimeError) as error:
                logger.warning("many threads that compute may cost the worker its lease: %s", error)

    def stop(self) -> None:
        """Blocks, if it was started."""
        self._stopped.set()
        with self._lock:
            if self._process:
                self._process.kill()  # First, in case a pulse is waiting for room in the pipe.
                for thread in self._threads:
                    thread.join()
                end_process(self._process)

    def _pulse(self) -> None:
        assert self._process and self._process.stdin
        pipe = self._process.stdin.fileno()
        with contextlib.suppress(OSError):  # The process is gone.
            while not self._stopped.wait(self._beat):
                if worker_id := self._in_need():
                    os.write(pipe, b"%d %f\n" % (worker_id, time.monotonic()))


@repeatable
@reads_clock_itself
def _keep_lease(tx: Transaction, worker_id: int) -> Operation[None]:
    tx.defer(_KEEP_LEASE, {"id": worker_id, "now": tx.now_if_known})
    yield from ()


def serve_as_pacemaker(connect: Callable[[], Transact], beat: float, timeout: float) -> None:
    """The other end of `Pacemaker`. It answers pulses until its parent is gone."""
    connection, due = functools.cache(connect), 0.0
    for pulse in sys.stdin.buffer:
        worker_id, sent_at = pulse.split()
        # Pulses that piled up during a try say nothing of whether the worker still runs.
        if float(sent_at) >= due:
            with contextlib.suppress(StoreError):  # The worker's own heartbeat reports these.
                connection()(Batch([Call(_keep_lease, (int(worker_id),))]), timeout)
            due = time.monotonic() + beat / 2
    os._exit(0)  # Closing the last connection to a file is for the parent, and not for us.
