"""The page served alone, where no application says who is asking. A token does instead."""

import hmac
import ipaddress
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import parse_qsl, quote, urlsplit

import trio
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from werkzeug import Response

import actors
import actors.blocking
from actors.integrations.prometheus import SnapshotCollector, Unreachable, read_collector
from actors.ops.calling import call
from actors.web.access import Access, Request
from actors.web.asgi import AsgiApp
from actors.web.site import Site, plain, redirect

_SECONDS_FOR_METRICS = 3.0


class _Standalone(Site):
    def __init__(
        self, client: actors.blocking.Client, token: str, hosts: Collection[str], access: Access
    ) -> None:
        super().__init__(client)
        self._token = token
        self._hosts = {"localhost", *(host.lower() for host in hosts)}
        self._access = access

    def authorize(self, request: Request) -> Access | None:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offers = [request.cookies.get(_cookie_name(request)), _token_in_address(request)]
        if scheme.lower() == "bearer":
            offers.append(bearer)
        is_let_in = self._is_for_us(request) and any(map(self._is_token, offers))
        return self._access if is_let_in else None

    def respond(self, request: Request, access: Access | None, body: bytes) -> Response:
        if not self._is_for_us(request):
            return plain("This server does not go by that name; give it with --host.\n", 403)
        if access is None:
            return plain("Open the address that `actors web` printed, with its token.\n", 403)
        if request.path == "/metrics" and request.method in ("GET", "HEAD"):
            return self._metrics()
        if _token_in_address(request) and request.method == "GET":
            return self._move_token_to_cookie(request)
        return super().respond(request, access, body)

    def _is_token(self, offer: str | None) -> bool:
        return hmac.compare_digest((offer or "").encode(errors="replace"), self._token.encode())

    def _is_for_us(self, request: Request) -> bool:
        """Any site can point a name of its own at this machine. It cannot do so with a number."""
        with suppress(ValueError):
            host = urlsplit(f"//{request.headers.get('Host', '')}").hostname or ""
            return host in self._hosts or bool(ipaddress.ip_address(host))
        return False

    def _move_token_to_cookie(self, request: Request) -> Response:
        """So that it stays out of the browser's history, and of links that are passed on."""
        rest = [x for x in request.query_string.split(b"&") if not x.startswith(b"token=")]
        page = quote(request.path.rpartition("/")[2])
        query = quote(b"&".join(rest), safe="&=%+")
        response = redirect(f"./{page}?{query}" if query else f"./{page}")
        name = _cookie_name(request)
        response.set_cookie(
            name, self._token, httponly=True, samesite="Lax", secure=request.is_secure
        )
        return response

    def _metrics(self) -> Response:
        try:
            collector = call(self.client, _read_in_time)
        except actors.StoreError:
            collector = None
        return Response(
            generate_latest(collector or Unreachable()), content_type=CONTENT_TYPE_LATEST
        )


async def _read_in_time(client: actors.Client) -> SnapshotCollector | None:
    with trio.move_on_after(_SECONDS_FOR_METRICS):
        return await read_collector(client)
    return None


def _token_in_address(request: Request) -> str | None:
    return dict(parse_qsl(request.query_string.decode("latin-1"))).get("token")


def _cookie_name(request: Request) -> str:
    """Ports share their cookies, so two servers on one machine need two names."""
    port = request.headers.get("Host", "").rpartition(":")[2]
    return f"actors-{port}" if port.isascii() and port.isdigit() else "actors"


def standalone_app(
    client: actors.blocking.Client, token: str, hosts: Collection[str], access: Access
) -> AsgiApp:
    site = _Standalone(client, token, hosts, access)
    return AsgiApp(site, site.authorize)
