"""One child process, as its worker sees it."""

import contextlib
import fcntl
import json
import logging
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

import trio

from actors.client.waiting import current_job_var
from actors.model.errors import ConfigError
from actors.store.drivers.forking import keep_from_children
from actors.worker.handlers.logs import FOR_JOB
from actors.worker.processes import pickling
from actors.worker.processes.wire import Connection, Kind, Message, frame

_MAIN = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from actors.worker.processes.child import main; main(*map(int, sys.argv[2:]))"
)
# Each wait in a thread ends after this long, which a test's autojumping clock takes for activity.
_WAIT_SECONDS = 0.1


class ChildProcess:
    def __init__(self, set_up: bytes) -> None:
        self.is_ready = False
        self._thread = trio.CapacityLimiter(1)  # Handlers may have all of trio's own.
        with contextlib.ExitStack() as theirs:
            jobs, their_jobs = socket.socketpair()
            answers, their_answers = socket.socketpair()
            their_lifeline, self._lifeline = socket.socketpair()
            self.jobs, self.answers = Connection(jobs), Connection(answers)
            ends = [theirs.enter_context(x).fileno() for x in (their_jobs, their_answers)]
            for ours in (jobs, answers, self._lifeline):
                keep_from_children(ours)
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            path = json.dumps([os.fspath(entry) for entry in sys.path])
            # In a session of its own it gets no Ctrl-C, and can be killed with all that it starts.
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-P", "-c", _MAIN, path, *map(str, ends)],
                stdin=subprocess.DEVNULL,
                pass_fds=[*ends, theirs.enter_context(their_lifeline).fileno()],
                start_new_session=True,
            )
            _kill_group_at_hang_up(their_lifeline, self._process.pid)
        with contextlib.suppress(ConnectionError):  # `get_ready` says what became of it.
            jobs.sendall(frame(Kind.SET_UP, set_up))
        jobs.setblocking(False)
        answers.setblocking(False)
        if hasattr(os, "waitid"):
            with contextlib.suppress(RuntimeError):  # The system's limit on threads.
                threading.Thread(target=self._hang_up_at_its_end, daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    @property
    def fate(self) -> str:
        pid, code = self._process.pid, self._process.returncode
        if code >= 0:
            return f"process {pid} exited with code {code}"
        return f"process {pid} died of signal {-code} ({signal.strsignal(-code)})"

    async def get_ready(self) -> None:
        """Wait until it has imported the tasks. After an error, it is fit only to be killed."""
        poll = select.poll()
        poll.register(self.jobs.socket, select.POLLIN)
        await self._wait_until(lambda: bool(poll.poll(1000 * _WAIT_SECONDS)))
        try:
            trouble = (await self.receive()).body.decode()
        except EOFError:
            await self.kill()
            trouble = self.fate
        if trouble:
            raise ConfigError(f'a child process for runs_in="process" could not start: {trouble}')
        self.is_ready = True

    async def receive(self) -> Message:
        """The next message that is not a record for the log."""
        while (message := await self.jobs.receive()).kind == Kind.LOG:
            with contextlib.suppress(Exception):  # The program's filters are no part of the job.
                _log(pickling.loads(message.body))
        return message

    async def end(self, patience: float) -> None:
        """Let it flush its files and run its `atexit` functions, and then make sure of it."""
        self.jobs.socket.close()
        for _ in range(round(patience / _WAIT_SECONDS) if self.is_ready else 0):
            if await trio.to_thread.run_sync(self._has_exited, limiter=self._thread):
                break
        await self.kill()

    async def kill(self) -> None:
        """Kill it and whatever it has started, and wait until it is gone. No cancel stops this."""
        if self._process.returncode is None:  # Once collected, its id may be another's.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        for end in (self.jobs.socket, self.answers.socket, self._lifeline):
            end.close()
        with trio.CancelScope(shield=True):
            await self._wait_until(self._has_exited)

    def _hang_up_at_its_end(self) -> None:
        """A process that it has forked from C would keep the sockets open, and hide its death."""
        with contextlib.suppress(ChildProcessError):  # It has been collected already.
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        for end in (self.jobs.socket, self.answers.socket):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _has_exited(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_WAIT_SECONDS)
        return self._process.returncode is not None

    async def _wait_until(self, has_happened: Callable[[], bool]) -> None:
        while not await trio.to_thread.run_sync(has_happened, limiter=self._thread):
            pass


def _log(fields: dict[str, Any]) -> None:
    job: Any = current_job_var.get(None)
    for_job, record = fields.pop(FOR_JOB, None), logging.makeLogRecord(fields)
    # A thread that an earlier job has left behind may still use that job's logger.
    if job and job.id == for_job:
        job.logger.keep_and_pass_on(record)
    elif (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        logger.handle(record)


def _kill_group_at_hang_up(end: socket.socket, group: int) -> None:
    """Have the kernel kill the child when the worker's end closes, as it does at any death.

    The child watches for that too, but cannot act while a handler is in C code that holds the GIL.
    """
    if sys.platform == "linux":
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
