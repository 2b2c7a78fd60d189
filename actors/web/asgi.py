"""The page as an ASGI application, on asyncio or trio. Each request is answered in a thread."""

import inspect
import os
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar
from werkzeug import Response
from werkzeug.datastructures import Headers

import actors
import actors.blocking
from actors.web.access import Access, Request, check_authorize, granted
from actors.web.site import MOST_BODY_BYTES, Site, open_site, reads_body

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Message], Awaitable[None]]
Authorize = Callable[[Request], Awaitable[Access | None] | Access | None]

# Threads of our own, so that pages that wait for a database cannot use up the host's.
_MOST_THREADS = 16
_threads = RunVar[CapacityLimiter]("actors.web.threads")


class AsgiApp:
    def __init__(self, site: Site, authorize: Authorize) -> None:
        self._site = site
        self._authorize = authorize

    async def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        request = read_request(scope)
        answer = await to_thread.run_sync(self._authorize, request)
        access = granted(await answer if inspect.isawaitable(answer) else answer)
        body = await _read_body(receive) if reads_body(request, access) else b""
        if body is not None:
            if _threads.get(None) is None:
                _threads.set(CapacityLimiter(_MOST_THREADS))
            respond = self._site.respond
            response = await to_thread.run_sync(
                respond, request, access, body, limiter=_threads.get()
            )
            await _send_response(request, response, send)

    def close(self) -> None:
        """Let go of the database."""
        self._site.close()

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await to_thread.run_sync(self.close)
        await send({"type": "lifespan.shutdown.complete"})


def read_request(scope: Mapping[str, Any]) -> Request:
    prefix, path = scope.get("root_path", "").rstrip("/"), scope["path"]
    headers = [(name.decode("latin-1"), text.decode("latin-1")) for name, text in scope["headers"]]
    # HTTP/2 may send each cookie in a header of its own.
    cookies = "; ".join(text for name, text in headers if name == "cookie")
    return Request(
        method=scope["method"],
        scheme=scope.get("scheme", "http"),
        prefix=prefix,
        # Older hosts take the prefix off themselves.
        path=path.removeprefix(prefix) if f"{path}/".startswith(f"{prefix}/") else path,
        query=scope["query_string"],
        headers=Headers([*(x for x in headers if x[0] != "cookie"), ("cookie", cookies)]),
        scope=scope,
    )


async def _read_body(receive: Receive) -> bytes | None:
    """It stops just past the limit. None if the browser has gone, and so meant nothing by it."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if not message.get("more_body") or len(body) > MOST_BODY_BYTES:
            return bytes(body)
    return None


async def _send_response(request: Request, response: Response, send: Send) -> None:
    headers = [(name.lower().encode(), text.encode("latin-1")) for name, text in response.headers]
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    body = b"" if request.method == "HEAD" else response.get_data()
    await send({"type": "http.response.body", "body": body})


def asgi_app(
    url: str | os.PathLike[str] | actors.blocking.Client,
    *,
    authorize: Authorize,
    schema: str | None = None,
) -> AsgiApp:
    """For FastAPI and the like. `authorize` may be async. It connects at its first request."""
    check_authorize(authorize)
    return AsgiApp(open_site(url, schema), authorize)
