"""`/healthz`, `/readyz` and `/metrics`, as an ASGI application on uvicorn.

It runs in a thread of the supervisor, where no handler can keep it from answering.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

import actors
import actors.aio
from actors.cli.options import Database
from actors.cli.probes import status
from actors.cli.probes.address import Address, listen_on
from actors.integrations import needs_extra

with needs_extra("listen"):
    import uvicorn
    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

    from actors.integrations.prometheus import SnapshotCollector, Unreachable, read_collector

log = logging.getLogger("actors")

Statuses = Callable[[], Collection[status.Status]]
Send = Callable[[Mapping[str, Any]], Awaitable[None]]

# However often it is scraped, the database is read at most once in this time.
_FRESH_SECONDS = 1.0
_SECONDS_TO_ANSWER = 3.0
_PLAIN_TEXT = "text/plain; charset=utf-8"


def serve(address: Address, database: Database, statuses: Statuses) -> None:
    """Answer requests from now until the process ends."""
    listener = listen_on(address)
    config = uvicorn.Config(
        _Endpoints(statuses, _Metrics(database)),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
    )
    server = uvicorn.Server(config)
    threading.Thread(target=server.run, args=[[listener]], name="actors-http", daemon=True).start()
    log.info("listening on %s", Address(*listener.getsockname()[:2]))


class _Metrics:
    """Reads the database when it is scraped, so that it keeps no connection and costs no more."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._latest: SnapshotCollector | None = None
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    async def render(self) -> bytes:
        async with self._reading:
            if time.monotonic() - self._read_at > _FRESH_SECONDS:
                self._latest, self._read_at = await self._read(), time.monotonic()
        return generate_latest(self._latest or Unreachable())

    async def _read(self) -> SnapshotCollector | None:
        url, schema = self._database.url, self._database.schema
        try:
            async with (
                asyncio.timeout(_SECONDS_TO_ANSWER),
                actors.aio.open_client(url, schema=schema, create=False) as client,
            ):
                return await read_collector(client)
        except (actors.ActorsError, TimeoutError) as error:
            # Once for each outage. The workers may be well, as when only they get a password.
            is_news = self._latest or self._read_at == -math.inf
            level = logging.WARNING if is_news else logging.DEBUG
            log.log(level, "no metrics could be read: %s", str(error) or "the read timed out")
            return None


class _Endpoints:
    def __init__(self, statuses: Statuses, metrics: _Metrics) -> None:
        self._statuses = statuses
        self._metrics = metrics

    async def __call__(self, request: Mapping[str, Any], receive: object, send: Send) -> None:
        code, body, kind = await self._answer(request["method"], request["path"])
        headers = {"content-type": kind, "content-length": str(len(body)), "allow": "GET, HEAD"}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": code, "headers": encoded})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, method: str, path: str) -> tuple[int, bytes, str]:
        if method not in ("GET", "HEAD"):
            return 405, b"these endpoints are read-only\n", _PLAIN_TEXT
        if path == "/healthz":
            return _verdict(status.is_live(self._statuses()), b"a worker is stuck\n")
        if path == "/readyz":
            reason = b"starting, draining or without the database\n"
            return _verdict(status.is_ready(self._statuses()), reason)
        if path == "/metrics":
            return 200, await self._metrics.render(), CONTENT_TYPE_LATEST
        return 404, b"try /healthz, /readyz or /metrics\n", _PLAIN_TEXT


def _verdict(is_well: bool, complaint: bytes) -> tuple[int, bytes, str]:
    return (200, b"ok\n", _PLAIN_TEXT) if is_well else (503, complaint, _PLAIN_TEXT)
