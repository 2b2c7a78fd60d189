"""The relay's process: it forwards loopback connections to a server, as a slow network would.

Each direction is one `Wire` that all connections share. Bytes that are read at time t leave when
the wire is free, take their size over the bandwidth to send, and arrive one delay later.

It prints its port, then reads commands from standard input and echoes each once it has obeyed.
`DOWN` drops every connection and refuses new ones, and `UP` ends that. The end of the input ends
the process. It runs as a script and imports only the standard library, so that it starts at once.
"""

import json
import os
import select
import selectors
import socket
import sys
import threading
import time
from collections import deque
from contextlib import suppress

DOWN, UP = b"d", b"u"

_LARGEST_READ = 1 << 16
_LARGEST_WINDOW = 1 << 22  # About what TCP keeps in flight for one connection.
_PACKET = 1500
# How far one connection may book a narrow wire ahead. A bulk insert must not starve a heartbeat.
_QUEUE_SECONDS = 0.01
_CONNECT_SECONDS = 10


class Wire:
    """One direction of the network. `bandwidth` is in bytes per second."""

    def __init__(self, delay: float, bandwidth: float | None) -> None:
        self._delay = delay
        self._seconds_per_byte = 1 / bandwidth if bandwidth else 0.0
        self._free_at = 0.0
        # What is on its way, in order of arrival: when, to whom, and the bytes (none for a close).
        self.in_flight: deque[tuple[float, End, bytes]] = deque()
        self.window, self.read_size = _LARGEST_WINDOW, _LARGEST_READ
        if bandwidth:
            self.window = min(self.window, max(_PACKET, int(bandwidth * (delay + _QUEUE_SECONDS))))
            self.read_size = min(self.read_size, max(_PACKET, int(bandwidth * _QUEUE_SECONDS / 4)))

    def carry(self, data: bytes, to: "End") -> None:
        self._free_at = max(self._free_at, time.monotonic()) + len(data) * self._seconds_per_byte
        self.in_flight.append((self._free_at + self._delay, to, data))

    def deliver(self) -> None:
        while self.in_flight and self.in_flight[0][0] <= time.monotonic():
            _, end, data = self.in_flight.popleft()
            end.arrive(data)


class End:
    """The socket to a client or to the server. What it reads goes over `wire` to `peer`."""

    peer: "End"

    def __init__(self, sock: socket.socket, wire: Wire, selector: selectors.BaseSelector) -> None:
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        self._wire = wire
        self._selector = selector
        self._watched = 0
        self._reading = True
        self._undelivered = 0  # Bytes read here that the peer has yet to write.
        self._unwritten = bytearray()
        self._peer_hung_up = False
        self.closed = False

    def read(self) -> None:
        try:
            data = self._socket.recv(self._wire.read_size)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._reading = bool(data)
        self._undelivered += len(data)
        self._wire.carry(data, self.peer)
        self.watch()

    def arrive(self, data: bytes) -> None:
        if not self.closed:
            self._unwritten += data
            self._peer_hung_up = not data
            self.write()

    def write(self) -> None:
        try:
            written = self._socket.send(self._unwritten) if self._unwritten else 0
        except BlockingIOError:
            written = 0
        except OSError:
            # Nobody is there. Reading finds that out too, after any last words.
            written = len(self._unwritten)
        del self._unwritten[:written]
        self.peer._undelivered -= written
        if self._has_written_all():
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            if self.peer._has_written_all():
                self.close()
                self.peer.close()
        self.watch()
        self.peer.watch()

    def _has_written_all(self) -> bool:
        return self._peer_hung_up and not self._unwritten

    def watch(self) -> None:
        """Wait for what this end can act on. Not reading is what slows a fast sender down."""
        wanted = 0
        if not self.closed:
            if self._reading and self._undelivered < self._wire.window:
                wanted |= selectors.EVENT_READ
            if self._unwritten:
                wanted |= selectors.EVENT_WRITE
        if wanted != self._watched:
            if self._watched:
                self._selector.unregister(self._socket)
            if wanted:
                self._selector.register(self._socket, wanted, self)
            self._watched = wanted

    def close(self) -> None:
        self.closed = True
        self.watch()
        self._socket.close()


class Forwarder:
    def __init__(self, host: str, port: int, delay: float, bandwidth: float | None) -> None:
        self._host, self._port = host, port
        self._wires = Wire(delay, bandwidth), Wire(delay, bandwidth)  # To the server, and back.
        self._selector = selectors.DefaultSelector()
        self._ends: list[End] = []
        self._down = False
        self._connected: deque[tuple[socket.socket, socket.socket]] = deque()
        self._bell, self._bell_push = os.pipe()  # One byte for each pair in `_connected`.

    def serve(self) -> None:
        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        self._selector.register(self._bell, selectors.EVENT_READ, self._link)
        self._selector.register(sys.stdin, selectors.EVENT_READ, self._obey)
        os.write(sys.stdout.fileno(), b"%d\n" % listener.getsockname()[1])
        while True:
            for key, events in self._wait():
                if not isinstance(end := key.data, End):
                    key.data()
                    continue
                if events & selectors.EVENT_READ and not end.closed:
                    end.read()
                if events & selectors.EVENT_WRITE and not end.closed:
                    end.write()
            for wire in self._wires:
                wire.deliver()

    def _wait(self) -> list[tuple[selectors.SelectorKey, int]]:
        """Sleep until a socket is ready or the next bytes arrive."""
        arrivals = [wire.in_flight[0][0] for wire in self._wires if wire.in_flight]
        if not arrivals:
            return self._selector.select()
        # epoll rounds a timeout up to whole milliseconds, and select() takes few descriptors.
        # So select() does the timing, on the selector's own descriptor.
        timeout = max(0.0, min(arrivals) - time.monotonic())
        ready, _, _ = select.select([self._selector], [], [], timeout)
        return self._selector.select(0) if ready else []

    def _accept(self, listener: socket.socket) -> None:
        """In a thread, since connecting blocks. A client is hung up on while the server is away."""
        while True:
            try:
                client, _ = listener.accept()
            except OSError:  # Out of descriptors, until some connection closes.
                time.sleep(0.1)
                continue
            try:
                if self._down:
                    raise ConnectionRefusedError
                self._connected.append((client, self._connect()))
                os.write(self._bell_push, b"!")
            except OSError:
                client.close()

    def _connect(self) -> socket.socket:
        if not self._host.startswith("/"):
            return socket.create_connection((self._host, self._port), _CONNECT_SECONDS)
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(f"{self._host}/.s.PGSQL.{self._port}")
            return server.dup()

    def _link(self) -> None:
        os.read(self._bell, 1)
        client, server = (
            End(sock, wire, self._selector)
            for sock, wire in zip(self._connected.popleft(), self._wires, strict=True)
        )
        client.peer, server.peer = server, client
        client.watch()
        server.watch()
        self._ends = [end for end in self._ends if not end.closed] + [client, server]
        self._drop_if_down()

    def _obey(self) -> None:
        if not (command := os.read(sys.stdin.fileno(), 1)):
            sys.exit()  # The pipe closes however the parent ends.
        self._down = command == DOWN
        self._drop_if_down()
        os.write(sys.stdout.fileno(), command)

    def _drop_if_down(self) -> None:
        while self._down and self._ends:
            self._ends.pop().close()


if __name__ == "__main__":
    Forwarder(*json.loads(sys.argv[1])).serve()
