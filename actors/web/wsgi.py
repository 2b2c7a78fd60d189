"""The page as a WSGI application."""

import os
from collections.abc import Callable, Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

import werkzeug
from werkzeug.wsgi import get_input_stream, get_path_info

import actors
import actors.blocking
from actors.web.access import Access, Request, check_authorize, granted
from actors.web.site import MOST_BODY_BYTES, Site, open_site, reads_body


class WsgiApp:
    def __init__(self, site: Site, authorize: Callable[[Request], Access | None]) -> None:
        self._site = site
        self._authorize = authorize

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        given = werkzeug.Request(environ, populate_request=False, shallow=True)
        request = Request(
            method=given.method,
            scheme=given.scheme,
            prefix=given.root_path,
            path=get_path_info(environ),
            query=given.query_string,
            headers=given.headers,
            environ=environ,
        )
        access = granted(self._authorize(request))
        body = bytearray()
        if reads_body(request, access):
            stream = get_input_stream(environ)
            while len(body) <= MOST_BODY_BYTES and (part := stream.read(2**16)):
                body += part
        return self._site.respond(request, access, bytes(body))(environ, start_response)

    def close(self) -> None:
        """Let go of the database."""
        self._site.close()


def wsgi_app(
    url: str | os.PathLike[str] | actors.blocking.Client,
    *,
    authorize: Callable[[Request], Access | None],
    schema: str | None = None,
) -> WsgiApp:
    """For Flask and the like. It connects at its first request."""
    check_authorize(authorize)
    return WsgiApp(open_site(url, schema), authorize)
