"""A loopback TCP proxy that breaks PostgreSQL connections on request.

It runs in threads, so it works under any event loop and for other processes too.
"""

import contextlib
import re
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from tests.support.postgres import HOST, with_port

_COMMIT = re.compile(rb"(^|;)\s*COMMIT\b", re.IGNORECASE)
_READY_AND_IDLE = b"Z\0\0\0\5I"
_HEARTBEAT = b"SET heartbeat_at"


class Proxy:
    """Forwards to the server on `port` for the length of a `with` block."""

    def __init__(self, port: int) -> None:
        self._server_port = port
        self._lock = threading.Lock()
        self._links: set[_Link] = set()
        self._threads: list[threading.Thread] = []
        self._refusing = False
        self._closing = False
        self._trap: _Trap | None = None
        self._countdown: _Countdown | None = None
        self._muting = False
        self.accepted = 0
        self._delivered = threading.Event()
        self.tripped = threading.Event()

    def __enter__(self) -> Self:
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._closing = True
        socket.create_connection((HOST, self.port)).close()  # closing does not wake `accept`
        self._acceptor.join()
        self._listener.close()
        self._delivered.set()
        self.cut()
        for thread in self._threads:
            thread.join()

    def url_for(self, url: str) -> str:
        """`url` through the proxy, without TLS, since the proxy has to read the stream."""
        return f"{with_port(url, self.port)}{'&' if '?' in url else '?'}sslmode=disable"

    def cut(self) -> None:
        """Drop every open connection."""
        with self._lock:
            for link in self._links:
                link.cut()

    def refuse(self, refusing: bool = True) -> None:
        """Hang up on new connections, or stop doing so. Open ones are left alone."""
        self._refusing = refusing

    def cut_at_commit(self, marker: bytes, when: Literal["before", "after"] = "before") -> None:
        """Once, cut the first connection that sends `marker` from now on, at its next COMMIT.

        "before" keeps the COMMIT from the server; "after" keeps the answer from the client.
        `tripped` is set at the cut. A driver sends a prepared statement's text only once, so
        a parameter's value makes a surer marker than SQL.
        """
        if when not in ("before", "after"):
            raise ValueError(f"when must be 'before' or 'after', not {when!r}")
        with self._lock:
            self.tripped.clear()
            self._trap = _Trap(marker, when)

    def cut_at_message(self, direction: Literal["requests", "replies"], number: int) -> None:
        """Once, cut the next connection that begins a write, when `number` messages have passed.

        Heartbeats are left alone. `tripped` is set at the cut.
        """
        with self._lock:
            self.tripped.clear()
            self._countdown = _Countdown(direction, number)

    def disarm(self) -> None:
        with self._lock:
            self._trap = self._countdown = None

    def delay_commit(self, marker: bytes) -> None:
        """Like `cut_at_commit`, but only the client is cut off, and the server is left waiting.

        The whole pipeline that holds the COMMIT reaches the server at `deliver`.
        """
        with self._lock:
            self.tripped.clear()
            self._delivered.clear()
            self._trap = _Trap(marker, "late")

    def deliver(self) -> None:
        """Send the delayed pipeline. `tripped` is set again once the server has answered it."""
        self.tripped.clear()
        self._delivered.set()

    def black_hole(self) -> None:
        """Go on accepting connections, but forward nothing on any, old or new."""
        self._muting = True
        self.silence(b"")

    def silence(self, marker: bytes) -> None:
        """Leave open, but forward nothing on, each connection that has ever sent `marker`."""
        with self._lock:
            for link in self._links:
                link.silent = link.silent or marker in link.sent

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            if self._closing:
                client.close()
                return
            try:
                if self._refusing:
                    raise ConnectionRefusedError
                link = _Link(client, socket.create_connection((HOST, self._server_port)))
            except OSError:
                client.close()
                continue
            with self._lock:
                link.silent = self._muting
                self.accepted += 1
                self._links.add(link)
            self._threads.append(threading.Thread(target=self._serve, args=[link], daemon=True))
            self._threads[-1].start()

    def _serve(self, link: "_Link") -> None:
        answers = threading.Thread(target=self._forward_answers, args=[link], daemon=True)
        answers.start()
        with contextlib.suppress(OSError):
            self._forward_requests(link)
        link.cut()
        answers.join()
        with self._lock:
            self._links.remove(link)
        link.client.close()
        link.server.close()

    def _forward_requests(self, link: "_Link") -> None:
        for pipeline in _pipelines(link.client):
            passed, when = self._pass_requests(link, pipeline)
            if when == "late":
                link.doomed = True
                link.client.shutdown(socket.SHUT_RDWR)
                self.tripped.set()
                self._delivered.wait()
                # The reply to an earlier pipeline may have come just now, and ended the link.
                with contextlib.suppress(OSError):
                    link.server.sendall(b"".join(pipeline))
                link.answered.wait()
                self.tripped.set()
                return
            link.doomed = link.doomed or when == "after"
            if not link.silent:
                link.server.sendall(b"".join(passed))
            if when == "before":
                self.tripped.set()
                return

    def _pass_requests(self, link: "_Link", pipeline: list[bytes]) -> tuple[list[bytes], str]:
        """The messages that may pass, and when to cut, if at all."""
        verdict = ""
        texts = [link.statement_of(message) for message in pipeline]
        begins_write = b"READ COMMITTED" in texts[0] and _HEARTBEAT not in b"".join(texts)
        with self._lock:
            countdown = self._countdown
            if countdown and not countdown.link and begins_write:
                countdown.link = link
        for place, message in enumerate(pipeline):
            verdict = self._inspect(link, message) or verdict
            if verdict == "before" or self._counts_down(link, "requests"):
                return pipeline[:place], "before"
        return pipeline, verdict

    def _counts_down(self, link: "_Link", direction: str) -> bool:
        """Count a message. True if it is the first that must not pass."""
        with self._lock:
            countdown = self._countdown
            if not (countdown and countdown.link is link and countdown.direction == direction):
                return False
            countdown.left -= 1
            if countdown.left < 0:
                self._countdown = None
            return countdown.left < 0

    def _forward_answers(self, link: "_Link") -> None:
        with contextlib.suppress(OSError):
            for message in _messages(link.server):
                if self._counts_down(link, "replies"):
                    self.tripped.set()
                    break
                if link.doomed:
                    if message[:1] == b"E" or message == _READY_AND_IDLE:
                        break
                elif not link.silent:
                    link.client.sendall(message)
        if link.doomed:
            self.tripped.set()
        link.answered.set()
        if not link.silent:
            link.cut()

    def _inspect(self, link: "_Link", message: bytes) -> str | None:
        """Record a message, and say when to cut if it springs the trap."""
        commits = message[:1] != b"P" and _COMMIT.search(link.statement_of(message))
        with self._lock:
            link.sent += message
            trap = self._trap
            if trap and trap.link is None and trap.marker in message:
                trap.link = link
            if trap and trap.link is link and commits:
                self._trap = None
                return trap.when
        return None


class _Link:
    """One client's connection and its counterpart to the server."""

    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client = client
        self.server = server
        self.sent = bytearray()
        self.silent = False
        self.doomed = False
        self.answered = threading.Event()
        self._prepared: dict[bytes, bytes] = {}
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def cut(self) -> None:
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def statement_of(self, message: bytes) -> bytes:
        """The SQL that this message prepares or runs, if any."""
        match message[:1], message[5:].split(b"\0", 2):
            case b"Q", [text, *_]:
                return text
            case b"P", [name, text, _]:
                self._prepared[name] = text
                return text
            case b"B", [_, name, _]:
                return self._prepared.get(name, b"")
        return b""


@dataclass
class _Trap:
    marker: bytes
    when: str
    link: _Link | None = None


@dataclass
class _Countdown:
    direction: str
    left: int
    link: _Link | None = None


def _pipelines(client: socket.socket) -> Iterator[list[bytes]]:
    """The messages that a client sends before it waits for an answer."""
    pipeline = []
    for message in _messages(client):
        pipeline.append(message)
        if message[:1] not in b"PBDEC":  # Parse, Bind, Describe, Execute and Close.
            yield pipeline
            pipeline = []


def _messages(client: socket.socket) -> Iterator[bytes]:
    """Whole messages, so that neither a marker nor a COMMIT is split between two reads."""
    with client.makefile("rb") as stream:
        while kind := stream.read(1):
            # Start-up messages have no type byte: they begin with their length's high byte, 0.
            header = kind + stream.read(3 if kind == b"\0" else 4)
            yield header + stream.read(max(0, int.from_bytes(header[-4:]) - 4))
