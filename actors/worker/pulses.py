"""Keeping the lease while a crowd of handlers' threads starves the heartbeat of the GIL.

Beside 300 threads that compute, a turn at the GIL comes every second or two, and a heartbeat needs
twenty. A pulse needs one. On SQLite it touches the worker's file, and on PostgreSQL it tells a
`Pacemaker`. The threads that send pulses start as a crowd gathers, before it can begin to compute.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable

import trio
from trio.lowlevel import enable_ki_protection

from actors.store.pacemaker import Pacemaker, Reachable
from actors.worker.handlers import thread_pool
from actors.worker.lease import Lease
from actors.worker.settings import Settings

logger = logging.getLogger("actors")

# The GIL goes to any one of those who wait for it. A lone thread can be passed over for a lease.
_PULSING_THREADS = 8
# A beat may need this many turns at the GIL, and each may come after one of every other thread's.
_TURNS_PER_BEAT = 60
_SMALLEST_CROWD = 8


class Pulses:
    def __init__(
        self, lease: Lease, settings: Settings, timeout: float, is_needed: Callable[[], bool]
    ) -> None:
        self._lease = lease
        self._beat = settings.beat
        self._timeout = timeout
        self._is_needed = is_needed
        starving = settings.lease / (_TURNS_PER_BEAT * sys.getswitchinterval())
        self._crowd = max(starving, _SMALLEST_CROWD)
        self._pacemaker: Pacemaker | None = None
        self._threads: list[threading.Thread] = []
        self._has_started = False
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._pid = os.getpid()

    @enable_ki_protection
    async def stand_by(self) -> None:
        thread_pool.growth_listeners.add(self._start_if_crowded)
        try:
            self._start_if_crowded()
            await trio.sleep_forever()
        finally:
            thread_pool.growth_listeners.remove(self._start_if_crowded)
            self._stopped.set()
            if self._has_started:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(self._stop, limiter=trio.CapacityLimiter(1))

    def _start_if_crowded(self) -> None:
        # A forked child must not keep its parent's lease.
        if thread_pool.count_threads() < self._crowd or os.getpid() != self._pid:
            return
        with self._lock:
            was_started, self._has_started = self._has_started, True
            if was_started or self._stopped.is_set():
                return
            try:
                if isinstance(driver := self._lease.store.driver, Reachable):
                    self._pacemaker = Pacemaker(driver, self._beat, self._timeout)
                for _ in range(_PULSING_THREADS):
                    thread = threading.Thread(target=self._pulse, name="actors-pulse", daemon=True)
                    thread.start()
                    self._threads.append(thread)
            except (OSError, RuntimeError) as error:
                logger.warning("many threads that compute may cost the worker its lease: %s", error)

    def _pulse(self) -> None:
        while not self._stopped.wait(self._beat):
            if self._is_needed():
                self._lease.touch()
                if self._pacemaker:
                    self._pacemaker.pulse(self._lease.identity)

    def _stop(self) -> None:
        with self._lock:
            if self._pacemaker:
                self._pacemaker.kill()
            for thread in self._threads:
                thread.join()
            if self._pacemaker:
                self._pacemaker.close()
