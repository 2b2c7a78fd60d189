"""The messages between a worker and one of its children.

There are two sockets. The worker sends jobs on the first, and the child sends all that it has to
say on that too. On the second the worker answers the child's requests. So the child's main thread
reads its jobs itself, and any other thread can wait for an answer meanwhile.
"""

import socket
import struct
from enum import IntEnum
from typing import NamedTuple

import trio

from actors.model.stacks import Frame

_HEADER = struct.Struct("!BQQ")
_READ_BYTES = 2**16


class Kind(IntEnum):
    # To the child
    SET_UP = 1
    RUN = 2
    ANSWER = 3
    # To the worker
    DONE = 4  # With the set-up, or with a job.
    REQUEST = 5
    WITHDRAW = 6  # A request.
    REPORTS = 7  # Calls to make on the attempt's outbox.
    LOG = 8


class RaisedInChild(NamedTuple):
    """What a handler's exception loses in its pickle."""

    stack: list[Frame]
    chain: tuple[str, str] | None
    """If it has causes or members: its whole traceback as text, and the line that raised it."""
    sentry_scopes: str | None


class Message(NamedTuple):
    kind: int
    request_id: int
    body: bytes


def frame(kind: Kind, body: bytes = b"", request_id: int = 0) -> bytes:
    return _HEADER.pack(kind, request_id, len(body)) + body


class Connection:
    """One end of a socket. A child blocks on it, and the worker awaits. Its end is `EOFError`."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._received = bytearray()

    def receive_blocking(self) -> Message:
        while not (message := self._take()):
            self.read()
        return message

    async def receive(self) -> Message:
        while not (message := self._take()):
            await trio.lowlevel.wait_readable(self.socket)
            self.read()
        return message

    async def send(self, data: bytes) -> None:
        """If the child is dead, this does nothing: `receive` is what finds that out."""
        left = memoryview(data)
        while left:
            try:
                left = left[self.socket.send(left) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self.socket)
            except ConnectionError:
                return

    def read(self) -> None:
        """Take in what has come, for a later `receive`."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._received += data

    def _take(self) -> Message | None:
        if len(self._received) < _HEADER.size:
            return None
        kind, request_id, size = _HEADER.unpack_from(self._received)
        if len(self._received) < (end := _HEADER.size + size):
            return None
        body = bytes(self._received[_HEADER.size : end])
        del self._received[:end]
        return Message(kind, request_id, body)
