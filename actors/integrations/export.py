"""Posts a client's events to an HTTP ingest endpoint."""

import dataclasses
import itertools
import json
import logging
import math
import re
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from typing import Any

import trio

import actors
from actors.integrations import needs_extra, seconds
from actors.integrations.batcher import RETRY, Batcher, open_batcher

with needs_extra("http"):
    import httpx

__all__ = ["export_events"]

# An event with its id, which stays the same across retries so that the endpoint can drop repeats.
Entry = tuple[int, actors.Event]

logger = logging.getLogger("actors")

_LOG_EVERY = 10.0
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"([!-~]([ -~\t]*[!-~])?)?")


@asynccontextmanager
async def export_events(
    client: actors.Client,
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    kinds: Iterable[str] | None = None,
    max_size: int = 500,
    max_wait: float | timedelta = 5.0,
    retry: actors.Retry = RETRY,
    timeout: float | timedelta = 10.0,
    buffer: int = 100_000,
    grace: float | timedelta = 10.0,
) -> AsyncIterator[Batcher[Entry]]:
    """Post the events of the block to `url`, as `{"events": [...], "missed": total}`.

    A slow endpoint never stalls a worker: events that find the buffer full are logged, and counted
    in `missed` and in the batcher's `dropped`. Leaving the block sends what is left, as
    `open_batcher` does.
    """
    endpoint = _endpoint(url)
    limit = seconds("timeout", timeout, positive=True)
    fields = _headers({} if headers is None else headers)

    async def post(batch: list[Entry]) -> None:
        records = [{"id": f"{number:032x}", **_plain(event)} for number, event in batch]
        # Plain ASCII, since error text may hold what UTF-8 cannot encode.
        body = json.dumps({"events": records, "missed": relay.missed}, default=_plain)
        with trio.move_on_after(limit):
            return _check(await http.post(endpoint, content=body))
        raise TimeoutError(f"{endpoint.host} did not answer within {limit:g} s")

    async with (
        _unlogged(endpoint),
        httpx.AsyncClient(headers=fields, timeout=None) as http,
        client.events(buffer, kinds=kinds) as events,
        open_batcher(
            post, max_size=max_size, max_wait=max_wait, retry=retry, buffer=buffer, grace=grace
        ) as batcher,
    ):
        relay = _Relay(events, batcher)
        try:
            async with actors.unwrapped_nursery() as nursery:
                nursery.start_soon(relay.run)
                yield batcher
                nursery.cancel_scope.cancel()
        finally:
            relay.finish()


class _Relay:
    """Moves events to the batcher. It never waits for room, so only the batcher needs a grace."""

    def __init__(self, events: actors.Events, batcher: Batcher[Entry]) -> None:
        self.missed = 0
        self._events = events
        self._batcher = batcher
        self._ids = itertools.count(secrets.randbits(127))
        self._refused = 0
        self._logged = 0
        self._logged_at = -math.inf

    async def run(self) -> None:
        async for event in self._events:
            self._add(event)
            if trio.current_time() >= self._logged_at + _LOG_EVERY:
                self._log_missed()

    def finish(self) -> None:
        with suppress(trio.WouldBlock):
            while True:
                self._add(self._events.receive_nowait())
        self._log_missed()

    def _add(self, event: actors.Event) -> None:
        try:
            self._batcher.add_nowait((next(self._ids), event))
        except trio.WouldBlock:
            self._refused += 1
        # One commit can overflow the subscription before this task has a turn.
        missed = self._refused + self._events.missed
        self._batcher.dropped += missed - self.missed
        self.missed = missed

    def _log_missed(self) -> None:
        if count := self.missed - self._logged:
            self._logged, self._logged_at = self.missed, trio.current_time()
            logger.error("the exporter missed %d event(s): its buffer was full", count)


@asynccontextmanager
async def _unlogged(endpoint: httpx.URL) -> AsyncIterator[None]:
    """httpx logs each URL that it requests, and any part of this one may be a secret."""

    def is_for_another_url(record: logging.LogRecord) -> bool:
        return endpoint not in (record.args or ())

    requests = logging.getLogger("httpx")
    requests.addFilter(is_for_another_url)
    try:
        yield
    finally:
        requests.removeFilter(is_for_another_url)


def _endpoint(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, TypeError):
        endpoint = httpx.URL(url)
        if endpoint.scheme in ("http", "https") and endpoint.host:
            return endpoint
    # The value is left out: it may hold a password.
    raise actors.ConfigError("url is not valid: give one such as https://example.com/ingest")


def _headers(given: Mapping[str, str]) -> httpx.Headers:
    """httpx checks these only as it sends, and its error quotes the value, which may be a token."""
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and _HEADER_NAME.fullmatch(name) for name in given
    ):
        raise actors.ConfigError('headers is not valid: give {"Name": "value"}, with bare names')
    fields = httpx.Headers({"Content-Type": "application/json"})
    for name, value in given.items():
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            rule = "give a string of printable ASCII, with no space or line break at either end"
            raise actors.ConfigError(f"headers[{name!r}] is not valid: {rule}")
        fields[name] = value
    return fields


def _plain(value: Any) -> Any:
    """One level of JSON data. `dataclasses.asdict` copies deeply, at more cost than a job has."""
    if isinstance(value, datetime):
        return value.isoformat()
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _check(response: httpx.Response) -> None:
    if response.is_success:
        return
    problem = httpx.HTTPError(f"{response.url.host} answered {response.status_code}")
    if response.is_server_error or response.status_code in (408, 425, 429):
        raise actors.RetryAfter(response.headers.get("Retry-After")) from problem
    raise actors.GiveUp from problem
