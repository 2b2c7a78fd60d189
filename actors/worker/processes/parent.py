"""The worker, as its child sees it. Any of the child's threads may use this."""

import contextlib
import itertools
import os
import pickle
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from actors.client.links.hub import Hub
from actors.model.errors import ActorsError, ConfigError
from actors.worker.attempts.state import AttemptState
from actors.worker.handlers.attempt import Attempt
from actors.worker.processes import pickling
from actors.worker.processes.wire import Connection, Kind, frame

T = TypeVar("T")

_SECONDS_BETWEEN_REPORTS = 0.005


class Parent:
    def __init__(self, jobs: socket.socket, answers: socket.socket) -> None:
        self.attempt: Attempt | None = None
        """The one that is running. The worker listens only while there is one."""
        self._reports: deque[tuple[AttemptState, str, tuple[Any, ...]]] = deque()
        self._has_reports = threading.Event()
        self._jobs, self._answers = Connection(jobs), Connection(answers)
        self._sending = threading.RLock()
        self._request_ids = itertools.count(1)
        self._requests: dict[int, Future[bytes]] = {}
        for end in (jobs, answers):
            end.set_inheritable(False)
        os.register_at_fork(after_in_child=self._let_go)
        for target in (self._hear_answers, self._keep_reporting):
            threading.Thread(target=target, name="actors-parent", daemon=True).start()

    def receive(self) -> bytes:
        return self._jobs.receive_blocking().body

    def send(self, kind: Kind, body: bytes = b"", request_id: int = 0) -> None:
        with self._sending, contextlib.suppress(ConnectionError):  # Then this process is ending.
            self._jobs.socket.sendall(frame(kind, body, request_id))

    def report(self, attempt: AttemptState, method: str, *args: Any) -> None:
        """Have the worker call a method of the attempt's outbox, soon. This never waits."""
        self._reports.append((attempt, method, args))
        if not self._has_reports.is_set():
            self._has_reports.set()

    def send_reports(self) -> None:
        with self._sending:
            reports = [self._reports.popleft() for _ in range(len(self._reports))]
            calls = [(method, args) for attempt, method, args in reports if attempt is self.attempt]
            progress = [each for each in calls if each[0] == "set_progress"]
            if calls := [each for each in calls if each[0] != "set_progress"] + progress[-1:]:
                self.send(Kind.REPORTS, pickle.dumps(calls))

    def end_job(self, body: bytes) -> None:
        with self._sending:
            self.send_reports()
            self.attempt = None
            self.send(Kind.DONE, body)

    def call(self, function: Callable[[Hub], Awaitable[T]]) -> T:
        """Have the worker await `function(hub)`, and wait for what that gives."""
        attempt = self.attempt
        request_id, answer = self.request(function)
        try:
            data = answer.result()
        except BaseException:  # From a signal's handler, such as an alarm's.
            self.withdraw(request_id)
            raise
        value: T
        value, error = pickling.loads(data, attempt)
        if error is not None:
            raise error
        return value

    def ask(self, function: Callable[[], T]) -> T:
        """`call`, for a plain function."""

        async def answer(_: Hub) -> T:
            return function()

        return self.call(answer)

    def request(self, function: Callable[[Hub], Awaitable[Any]]) -> tuple[int, Future[bytes]]:
        with self._sending:
            if self.attempt is None:
                raise ActorsError(
                    "a job's client works only in its own process, and while its handler runs; "
                    "elsewhere, use actors.blocking.open_client(url)"
                )
            try:
                body = pickling.dumps(function, self.attempt)
            except ActorsError:
                raise
            except Exception as error:
                raise ConfigError(f"this cannot be sent from a child process: {error}") from None
            request_id = next(self._request_ids)
            answer = self._requests[request_id] = Future()
            self.send_reports()  # What a step has emitted must come before its result.
            self.send(Kind.REQUEST, body, request_id)
        return request_id, answer

    def withdraw(self, request_id: int) -> None:
        self.send(Kind.WITHDRAW, request_id=request_id)

    def _hear_answers(self) -> None:
        try:
            while True:
                answer = self._answers.receive_blocking()
                self._requests.pop(answer.request_id).set_result(answer.body)
        finally:  # The worker is gone.
            os.killpg(0, signal.SIGKILL)

    def _keep_reporting(self) -> None:
        while self._has_reports.wait():
            self._has_reports.clear()
            self.send_reports()
            time.sleep(_SECONDS_BETWEEN_REPORTS)

    def _let_go(self) -> None:
        """A handler's fork that kept the sockets open would hide this process's death."""
        self.attempt, self._sending = None, threading.RLock()
        self._jobs.socket.close()
        self._answers.socket.close()
