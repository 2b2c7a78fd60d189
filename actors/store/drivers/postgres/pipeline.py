"""One connection to PostgreSQL in libpq's pipeline mode: many statements to a round trip.

`send` queues a group of statements, and `receive` waits for the rows of them all. This uses
psycopg's `pq` layer, so trio can wait on the socket itself, and a thread can do the same.
"""

import contextlib
import itertools
import secrets
import selectors
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psycopg
import trio
from psycopg import pq
from psycopg.adapt import Transformer

Statement = tuple[str, Sequence[Any]]

_TEXT, _BINARY = 0, 1
_TEXT_OID = 25
_MOST_PREPARED = 1000
_COMMITS_PER_WRITER = 10_000
# A server that cannot write to us stops reading, so a sender has to read now and then.
_SEND_TICK = 0.02
_SYNC, _TUPLES = pq.ExecStatus.PIPELINE_SYNC, pq.ExecStatus.TUPLES_OK
_FAILED, _SKIPPED = pq.ExecStatus.FATAL_ERROR, pq.ExecStatus.PIPELINE_ABORTED

_pack_length = struct.Struct("!i").pack
_pack_array_header = struct.Struct("!5i").pack
_NULL = _pack_length(-1)


class StatementFailed(Exception):
    """The server refused a statement, and skipped the rest of its group."""

    def __init__(self, result: Any, replies: list[Sequence[Any]]) -> None:
        def field(name: pq.DiagnosticField) -> str:
            return str(result.error_field(name) or b"", "utf-8", "replace")

        message = field(pq.DiagnosticField.MESSAGE_PRIMARY)
        super().__init__(message or str(result.error_message, "utf-8", "replace"))
        self.sqlstate = field(pq.DiagnosticField.SQLSTATE) or None
        self.is_fatal = field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) != "ERROR"
        """Whether it ends the session."""
        self.replies = replies
        """The rows of the statements before it."""


ERRORS = (StatementFailed, psycopg.Error, OSError)
"""What a pipeline raises."""


class Pipeline:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self.pooled = True
        """Behind a pooler the next transaction may meet another session, so nothing is prepared."""
        self._writer = 0
        self._serials = itertools.count(1)
        self.used_at = time.monotonic()
        self._connection = connection
        self._server = connection.pgconn
        self._rows = Transformer(connection)
        self._prepared: dict[str, bytes] = {}
        self._names = itertools.count()
        # For each group that was sent, what each result answers: a statement to prepare, or None.
        self._groups: deque[deque[tuple[str, bytes] | None]] = deque()
        # The same for the group that is being sent.
        self._expected: deque[tuple[str, bytes] | None] = deque()
        self._preparing: dict[str, bytes] = {}
        self._replies: list[Sequence[Any]] = []
        self._failure: StatementFailed | None = None
        self._unsent = False
        self._server.enter_pipeline_mode()

    @property
    def backend_pid(self) -> int:
        return self._server.backend_pid

    @property
    def is_reusable(self) -> bool:
        return not self._connection.closed and len(self._prepared) < _MOST_PREPARED

    def name_commit(self) -> tuple[int, int]:
        """The writer and the serial number for a receipt."""
        # Under an old snapshot an update passes every earlier version of its row.
        if (serial := next(self._serials)) % _COMMITS_PER_WRITER == 1:
            self._writer = secrets.randbits(63)
        return self._writer, serial

    def is_alive(self) -> bool:
        """False if the server is known to have hung up while this was idle."""
        try:
            self._server.consume_input()  # Its last words, if any, and then the end of the stream.
            self._server.consume_input()
        except psycopg.Error:
            return False
        return True

    def send(self, statements: Sequence[Statement]) -> None:
        """Send a group. The replies to any earlier group that was not received are dropped."""
        self._queue(statements)
        self._end_group()
        self._unsent = bool(self._server.flush())

    def send_ahead(self, statements: Sequence[Statement]) -> None:
        """Send the first statements of a group, for the server to work on. `send` ends it."""
        self._queue(statements)
        self._unsent = bool(self._server.flush())

    def roll_back(self) -> None:
        """Nobody needs to wait for the reply."""
        if self._expected:  # In a group that has failed, the server would skip it.
            self._end_group()
        self.send([("ROLLBACK", ())])

    def _queue(self, statements: Sequence[Statement]) -> None:
        server = self._server
        for sql, values in statements:
            parameters, formats = _encode(values)
            if self.pooled:
                server.send_query_params(sql.encode(), parameters, None, formats, _BINARY)
            else:
                if not (name := self._prepared.get(sql) or self._preparing.get(sql)):
                    name = self._preparing[sql] = b"actors_%d" % next(self._names)
                    server.send_prepare(name, sql.encode())
                    self._expected.append((sql, name))
                server.send_query_prepared(name, parameters, formats, _BINARY)
            self._expected.append(None)

    def _end_group(self) -> None:
        self._server.pipeline_sync()
        self._groups.append(self._expected)
        self._expected, self._preparing = deque(), {}

    async def receive(self, timeout: float) -> list[Sequence[Any]]:
        """The rows of each statement of the last group. After a cancel, this can be called again.

        Raises `TimeoutError` once nothing has moved for `timeout` seconds.
        """
        moved_at = trio.current_time()
        while True:
            if await self._wait(min(timeout, _SEND_TICK) if self._unsent else timeout):
                moved_at = trio.current_time()
            elif trio.current_time() - moved_at >= timeout and not self._wait_blocking(0):
                raise TimeoutError  # The last look tells a silent server from a stalled loop.
            if self._advance():
                return self._take_replies()

    async def drop_replies(self, timeout: float) -> None:
        """Wait for those that nobody wanted."""
        with contextlib.suppress(StatementFailed):
            if self._groups and not self._advance():
                await self.receive(timeout)
        self._replies, self._failure = [], None

    def receive_blocking(self, timeout: float) -> list[Sequence[Any]]:
        """`receive`, in a thread."""
        while self._wait_blocking(timeout):
            if self._advance():
                return self._take_replies()
        raise TimeoutError

    async def wait_for_notifications(self, timeout: float) -> None:
        if await self._wait(timeout):
            self._read_while_idle()

    def wait_for_notifications_blocking(self, timeout: float) -> bool:
        """`wait_for_notifications`, in a thread. False if nothing at all came."""
        if has_input := self._wait_blocking(timeout):
            self._read_while_idle()
        return has_input

    def take_notifications(self) -> Iterator[str]:
        while notification := self._server.notifies():
            yield notification.extra.decode(errors="replace")

    def interrupt(self) -> None:
        """Make a `receive_blocking` in another thread fail at once."""
        with contextlib.suppress(OSError, psycopg.Error):
            duplicate = socket.socket(fileno=socket.dup(self._server.socket))
            with duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()

    async def _wait(self, timeout: float) -> bool:
        wait = trio.lowlevel.wait_writable if self._unsent else trio.lowlevel.wait_readable
        with trio.move_on_after(timeout):
            await wait(self._server.socket)
            return True
        return False

    def _wait_blocking(self, timeout: float) -> bool:
        with selectors.DefaultSelector() as selector:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
            selector.register(self._server.socket, events)
            return bool(selector.select(timeout))

    def _read_while_idle(self) -> None:
        if not self._groups:
            self._server.consume_input()
        elif self._advance():  # libpq gives no notification that follows an unread reply.
            self._replies, self._failure = [], None

    def _advance(self) -> bool:
        """Send and read what the socket allows. True once every group is answered."""
        if self._unsent:
            self._unsent = bool(self._server.flush())
        # Twice, since TLS may hold the rest of a record that the socket no longer shows.
        for _ in range(2):
            self._server.consume_input()
            if self._read_results():
                return True
        return False

    def _read_results(self) -> bool:
        server = self._server
        while not server.is_busy():
            if (result := server.get_result()) is None:  # It ends each statement's results.
                if server.status == pq.ConnStatus.BAD:
                    raise self._failure or psycopg.OperationalError("the connection was lost")
                continue
            status = result.status
            if status == _SYNC:
                self._groups.popleft()
                if not self._groups:
                    return True
                self._replies, self._failure = [], None
            elif status == _FAILED:
                self._failure = self._failure or StatementFailed(result, self._replies)
            elif status == _SKIPPED:
                pass
            elif prepared := self._groups[0].popleft():
                self._prepared.update([prepared])
            elif status == _TUPLES and (count := result.ntuples):
                self._rows.set_pgresult(result)
                self._replies.append(self._rows.load_rows(0, count, tuple))
            else:
                self._replies.append([])
        return False

    def _take_replies(self) -> list[Sequence[Any]]:
        replies, failure = self._replies, self._failure
        self._replies, self._failure = [], None
        self._rows.set_pgresult(None)  # It would keep the last rows alive.
        self.used_at = time.monotonic()
        if failure:
            raise failure
        return replies


def _encode(values: Sequence[Any]) -> tuple[list[bytes | None], list[int]]:
    """Parameters and their formats. psycopg's own adapters take five times as long over lists."""
    parameters: list[bytes | None] = []
    formats = [_TEXT] * len(values)
    for value in values:
        if value is None:
            parameters.append(None)
        elif not isinstance(value, list):
            parameters.append(str(value).encode())
        elif isinstance(next((each for each in value if each is not None), None), str):
            formats[len(parameters)] = _BINARY
            parameters.append(_text_array(value))
        else:
            numbers = ",".join(map(str, value)).replace("None", "NULL")
            parameters.append(b"{%s}" % numbers.encode())
    return parameters, formats


def _text_array(texts: list[Any]) -> bytes:
    """In the binary format, which needs no escaping."""
    has_nulls = None in texts
    header = _pack_array_header(1, has_nulls, _TEXT_OID, len(texts), 1)
    encode: Callable[[str], bytes] = str.encode
    if has_nulls:
        encoded = (None if each is None else encode(each) for each in texts)
        items = [_NULL if each is None else _pack_length(len(each)) + each for each in encoded]
        return b"".join([header, *items])
    plain = list(map(encode, texts))
    parts = [header] * (2 * len(plain) + 1)
    parts[1::2], parts[2::2] = map(_pack_length, map(len, plain)), plain
    return b"".join(parts)
