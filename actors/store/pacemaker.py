"""A process that renews a lease on PostgreSQL, for a worker whose threads starve its heartbeat.

A transaction needs twenty turns at the GIL. A pulse needs one: it is a line written to this
process, which answers it with a renewal. A worker that is frozen or dead sends no pulses.

Only the worker can call the function that gives passwords. So when a renewal fails, this process
says so, and the worker answers with a new login.
"""

import base64
import contextlib
import functools
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol, runtime_checkable

from actors.model.errors import StoreError
from actors.store.calls import Call, Calls
from actors.store.drivers.driver import Transact
from actors.store.drivers.subprocesses import end_process, start_python
from actors.store.sql.operation import Operation, reads_clock_itself, repeatable
from actors.store.transaction import Transaction
from actors.store.workers import Identity

_KEEP_LEASE = """
    UPDATE actors_workers SET heartbeat_at = {now}
    WHERE id = :id AND instance = :instance AND lease > 0"""
_LOGIN = b"login "

# Most workers never send a pulse. Until the first, the process is a bare interpreter.
_PROGRAM = """
if sys.stdin.buffer.peek():
    from actors.store.pacemaker import serve_as_pacemaker
    serve_as_pacemaker(*pickle.loads(argument))
"""


@runtime_checkable
class Reachable(Protocol):
    """A driver whose server other processes can reach."""

    def connect_elsewhere(self, *, afresh: bool) -> Callable[[], Transact]:
        """Can be pickled, and called in another process. `afresh` blocks to get a new password."""


class Pacemaker:
    def __init__(self, driver: Reachable, beat: float, timeout: float) -> None:
        connect = driver.connect_elsewhere(afresh=False)
        self._process = start_python(_PROGRAM, pickle.dumps((connect, beat, timeout)))
        with contextlib.suppress(RuntimeError):  # The system's limit on threads.
            threading.Thread(target=self._give_logins, args=[driver], daemon=True).start()

    def pulse(self, worker: Identity) -> None:
        self._write(f"{worker.id} {worker.instance} {time.monotonic()}".encode())

    def _give_logins(self, driver: Reachable) -> None:
        assert self._process.stdout
        with contextlib.suppress(OSError, ValueError):  # It has been closed.
            while os.read(self._process.stdout.fileno(), 4096):
                with contextlib.suppress(StoreError):
                    login = pickle.dumps(driver.connect_elsewhere(afresh=True))
                    self._write(_LOGIN + base64.b64encode(login))

    def _write(self, line: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # The process is gone.
            os.write(self._process.stdin.fileno(), line + b"\n")

    def kill(self) -> None:
        """This also frees a pulse that is waiting for room in the pipe."""
        self._process.kill()

    def close(self) -> None:
        end_process(self._process)


@repeatable
@reads_clock_itself
def _keep_lease(tx: Transaction, worker: Identity) -> Operation[None]:
    tx.defer(_KEEP_LEASE, worker._asdict() | {"now": tx.now_if_known})
    yield from ()


def serve_as_pacemaker(connect: Callable[[], Transact], beat: float, timeout: float) -> None:
    """The other end of `Pacemaker`. It answers pulses until its parent is gone."""
    connection, due = functools.cache(connect), 0.0
    has_failed = False
    for line in sys.stdin.buffer:
        if line.startswith(_LOGIN):
            if has_failed:  # Otherwise it has a connection again, which it keeps.
                connection = functools.cache(pickle.loads(base64.b64decode(line[len(_LOGIN) :])))
            continue
        worker_id, instance, sent_at = line.decode().split()
        # Pulses that piled up during a try say nothing of whether the worker still runs.
        if float(sent_at) >= due:
            renew = Call(_keep_lease, (Identity(int(worker_id), instance),))
            try:
                connection()(Calls([renew]), timeout)
                has_failed = False
            except StoreError:  # The worker's own heartbeat reports these.
                has_failed = True
                with contextlib.suppress(OSError):
                    os.write(sys.stdout.fileno(), b"?")
            due = time.monotonic() + beat / 2
    os._exit(0)
