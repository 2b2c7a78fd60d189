"""A loopback port that leads to PostgreSQL over a slower network, which can also be cut.

The forwarding has a process of its own, `relay_process`, so that no busy event loop delays it.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO
from urllib.parse import quote, urlencode

import trio

import actors
from actors.load import relay_process
from actors.load.scenario import Network

_ADDRESS_OPTIONS = ("host", "hostaddr", "port")


@dataclass(frozen=True)
class Relay:
    """`url` leads to the same database, through the relay."""

    url: str
    _commands: IO[bytes]
    _echoes: IO[bytes]

    async def outage(self, seconds: float) -> None:
        """Drop every connection, and refuse new ones for this long."""
        self._command(relay_process.DOWN)
        try:
            await trio.sleep(seconds)
        finally:
            self._command(relay_process.UP)

    def _command(self, command: bytes) -> None:
        self._commands.write(command)
        self._echoes.read(1)  # Comes at once, since the relay's loop never blocks.


@contextmanager
def open_relay(url: str, network: Network | None = None) -> Iterator[Relay]:
    """Relay to the server of `url` for the length of the block. The server may come and go.

    `url` is as psycopg takes it.
    """
    delay, bandwidth = (network.round_trip / 2, network.bandwidth) if network else (0.0, None)
    orders = json.dumps([*_server_of(url), delay, bandwidth])
    with subprocess.Popen(
        [sys.executable, "-I", "-S", relay_process.__file__, orders],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        process_group=0,  # Ctrl-C is for us: clients need the relay while they close.
    ) as process:
        assert process.stdin and process.stdout
        try:
            if not (port := process.stdout.readline()):
                raise actors.StoreError(f"the relay exited with status {process.wait()}")
            yield Relay(_through(url, int(port)), process.stdin, process.stdout)
        finally:
            process.kill()


def _options_of(url: str) -> dict[str, str]:
    """What the URL says, with the environment's address where it gives none."""
    from psycopg.conninfo import conninfo_to_dict  # An optional dependency.

    given = conninfo_to_dict(url)
    address = {option: os.environ.get(f"PG{option.upper()}", "") for option in _ADDRESS_OPTIONS}
    return address | {option: str(value) for option, value in given.items() if value}


def _server_of(url: str) -> tuple[str, int]:
    """The host, or the directory of a Unix socket, and the port."""
    host, address, port = map(_options_of(url).__getitem__, _ADDRESS_OPTIONS)
    host = address or host
    if not host or "," in host + port:
        raise actors.ConfigError(
            "an outage or a [network] table needs a database URL that names exactly one host, "
            "as in postgresql://localhost/app"
        )
    return host, int(port or 5432)


def _through(url: str, port: int) -> str:
    """The host keeps its name, which TLS checks. `hostaddr` says where to connect instead.

    This is a URL rather than psycopg's keywords, so that other drivers can use it too.
    """
    given = _options_of(url)
    name = given["host"]
    host = "127.0.0.1" if not name or name.startswith(("/", "@")) else name
    options = {key: value for key, value in given.items() if key not in _ADDRESS_OPTIONS}
    path = quote(options.pop("dbname", ""), safe="")
    login = ":".join(quote(options.pop(part, ""), safe="") for part in ("user", "password"))
    if host != "127.0.0.1" or given["hostaddr"]:
        options["hostaddr"] = "127.0.0.1"
    query = urlencode(options, quote_via=quote)
    server = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return f"postgresql://{login.removesuffix(':')}@{server}/{path}?{query}".replace("//@", "//")
