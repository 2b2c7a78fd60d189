"""Posts a client's events to an HTTP ingest endpoint."""

import dataclasses
import json
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

import trio

import actors
from actors.integrations import needs_extra, seconds
from actors.integrations.batcher import RETRY, Batcher, open_batcher

with needs_extra("http"):
    import httpx

__all__ = ["export_events"]

Record = dict[str, Any]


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
    buffer: int = 10_000,
    grace: float | timedelta = 10.0,
) -> AsyncIterator[Batcher[Record]]:
    """Post the events of the block to `url`, as `{"events": [...], "missed": total}`.

    A slow endpoint never stalls a worker: once the buffers are full, events are counted in
    `missed`. Leaving the block sends what is left, as `open_batcher` does.
    """
    endpoint = _endpoint(url)
    wanted = _kinds(kinds)
    limit = seconds("timeout", timeout, positive=True)
    # httpx logs each URL that it requests, so the password travels apart from it.
    auth = (endpoint.username, endpoint.password) if endpoint.userinfo else None
    endpoint = endpoint.copy_with(userinfo=b"")
    fields = httpx.Headers({"Content-Type": "application/json"})
    fields.update(headers)

    async def post(batch: list[Record]) -> None:
        # Plain ASCII, since error text may hold what UTF-8 cannot encode.
        body = json.dumps({"events": batch, "missed": events.missed})
        with trio.move_on_after(limit):
            return _check(await http.post(endpoint, content=body))
        raise TimeoutError(f"{endpoint.host} did not answer within {limit:g} s")

    async def relay(batcher: Batcher[Record]) -> None:
        async for event in events:
            if event.kind in wanted:
                # Kept here until it is added, so that cancelling the relay does not lose it.
                in_hand.append(_record(event))
                await batcher.add(in_hand[0])
                in_hand.pop()

    in_hand: list[Record] = []
    async with (
        httpx.AsyncClient(headers=fields, auth=auth, timeout=None) as http,
        client.events(buffer=buffer) as events,
        open_batcher(
            post, max_size=max_size, max_wait=max_wait, retry=retry, grace=grace
        ) as batcher,
    ):
        try:
            async with actors.unwrapped_nursery() as nursery:
                nursery.start_soon(relay, batcher)
                yield batcher
                nursery.cancel_scope.cancel()
        finally:
            with suppress(trio.WouldBlock, trio.EndOfChannel):
                while True:
                    if (event := events.receive_nowait()).kind in wanted:
                        in_hand.append(_record(event))
            with trio.move_on_after(seconds("grace", grace), shield=True):
                while in_hand:
                    await batcher.add(in_hand[0])
                    del in_hand[0]
            if in_hand:
                batcher._drop(len(in_hand), "the exporter's grace ran out")


def _endpoint(url: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, TypeError):
        endpoint = httpx.URL(url)
        if endpoint.scheme in ("http", "https") and endpoint.host:
            return endpoint
    # The value is left out: it may hold a password.
    raise actors.ConfigError("url is not valid: give one such as https://example.com/ingest")


def _kinds(kinds: Iterable[str] | None) -> frozenset[actors.EventKind]:
    try:
        return frozenset(actors.EventKind if kinds is None else map(actors.EventKind, kinds))
    except (ValueError, TypeError):
        rule = f"give a list of {', '.join(actors.EventKind)}"
        raise actors.ConfigError(f"kinds={kinds!r} is not valid: {rule}") from None


def _record(event: actors.Event) -> Record:
    """`id` stays the same across retries, so that the endpoint can drop repeats."""
    return dataclasses.asdict(event) | {"id": uuid.uuid4().hex, "at": event.at.isoformat()}


def _check(response: httpx.Response) -> None:
    if response.is_success:
        return
    problem = httpx.HTTPError(f"{response.url.host} answered {response.status_code}")
    if response.is_server_error or response.status_code in (408, 425, 429):
        raise actors.RetryAfter(response.headers.get("Retry-After")) from problem
    raise actors.GiveUp from problem
