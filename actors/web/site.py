"""The application itself, whatever hosts it: from a request and its rights to a response.

Every address in a page is relative, so it works under any prefix, even one that a proxy hides.
"""

import functools
import os
from collections.abc import Awaitable, Callable
from urllib.parse import parse_qsl, quote

import trio
from werkzeug import Response
from werkzeug.exceptions import BadRequest, Forbidden, HTTPException, RequestEntityTooLarge
from werkzeug.http import HTTP_STATUS_CODES
from werkzeug.routing import Map, Rule

import actors
import actors.blocking
from actors.ops import log
from actors.ops.calling import call
from actors.web import render
from actors.web.access import Access, Request
from actors.web.pages import cluster, dialogs, job, job_lists, overview
from actors.web.visit import Answer, Page, Redirect, Text, Visit

MOST_BODY_BYTES = 2 * 2**20
# The client would try for half a minute, and a person should hear sooner that it is away.
_SECONDS_TO_READ = 6.0

_PAGES: dict[str, Callable[..., Awaitable[Answer]]] = {
    "/": overview.overview,
    "/<any(queue, task):kind>s": overview.lanes,
    "/<any(queue, task):kind>": overview.lane,
    "/jobs": job_lists.listed,
    "/search": job_lists.search,
    "/jobs/<int(max=9223372036854775807):job_id>": job.page,
    "/jobs/<int(max=9223372036854775807):job_id>/<part>": job.whole_part,
    "/errors": cluster.errors,
    "/limits": cluster.limits,
    "/schedules": cluster.schedules,
    "/workers": cluster.workers,
    "/log": cluster.actions,
}
_ROUTES = Map(
    [
        *(Rule(path, endpoint=page, methods=["GET"]) for path, page in _PAGES.items()),
        Rule("/do/<name>", endpoint=dialogs.page, methods=["GET", "POST"]),
        Rule("/static/<name>", endpoint="static", methods=["GET"]),
    ],
    merge_slashes=False,
).bind("")

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # With no-referrer, our own posts would have no Origin.
    "Cache-Control": "no-store",
}


def reads_body(request: Request, access: Access | None) -> bool:
    return request.method == "POST" and access is not None and access.actions


def plain(text: str, status: int = 200) -> Response:
    return Response(text.encode(errors="backslashreplace"), status, _HEADERS, "text/plain")


def redirect(location: str) -> Response:
    return Response(b"", 303, _HEADERS | {"Location": location})


class Site:
    def __init__(self, client: actors.blocking.Client, *, owns_client: bool = False) -> None:
        self.client = client
        self._owns_client = owns_client

    def close(self) -> None:
        if self._owns_client:
            self.client.close()

    def respond(self, request: Request, access: Access | None, body: bytes) -> Response:
        if access is None:
            return plain("You have no access to this page.\n", 403)
        if request.lacks_final_slash and request.root_path:
            return redirect(f"./{quote(request.root_path.rpartition('/')[2])}/")
        root = "../" * (request.path.count("/") - 1) or "./"
        try:
            answer = self._answer(request, access, body)
        except (HTTPException, actors.ActorsError) as error:
            answer = _problem(error, request, access)
        match answer:
            case Redirect(to):
                return redirect(root + to)
            case Text(text):
                return plain(text)
            case Page(template, values, status):
                html = render.page(template, values, root, access, request.path)
                return Response(html, status, _HEADERS, "text/html")
        answer.headers.update(_HEADERS | dict(answer.headers))
        return answer

    def _answer(self, request: Request, access: Access, body: bytes) -> Answer | Response:
        page, arguments = _ROUTES.match(request.path, request.method)
        if page == "static":
            return render.static_file(arguments["name"])
        if page is dialogs.page and not access.actions:
            raise Forbidden("You may look, but not change anything.")
        try:
            query = request.args
        except UnicodeError:
            raise BadRequest("The address is not valid UTF-8.") from None
        form = _read_form(request, body) if request.method == "POST" else None

        async def answer(client: actors.Client) -> Answer:
            return await _run(
                functools.partial(page, **arguments), Visit(client, access, query, form)
            )

        return call(self.client, answer)


def open_site(url: str | os.PathLike[str] | actors.blocking.Client, schema: str | None) -> Site:
    if isinstance(url, actors.blocking.Client):
        return Site(url)
    return Site(actors.blocking.open_client(url, schema=schema, create=False), owns_client=True)


def _read_form(request: Request, body: bytes) -> dict[str, str]:
    if request.is_cross_site:
        raise Forbidden("This was posted from another site, so nothing was changed.")
    if len(body) > MOST_BODY_BYTES:
        raise RequestEntityTooLarge(f"A form may take up to {MOST_BODY_BYTES:,} bytes.")
    try:
        return dict(parse_qsl(body.decode(), errors="strict", max_num_fields=20))
    except ValueError as error:
        raise BadRequest(f"The form cannot be read: {error}") from None


async def _run(page: Callable[[Visit], Awaitable[Answer]], visit: Visit) -> Answer:
    if visit.form is not None:  # An action takes as long as it needs.
        return await page(visit)
    with trio.move_on_after(_SECONDS_TO_READ):
        answer = await page(visit)
        if isinstance(answer, Page) and (done := visit.number("done")):
            entries = await log.read(visit.client, 1, done + 1)
            notices = [entry.outcome for entry in entries if entry.id == done]
            return answer._replace(values={**answer.values, "notices": notices})
        return answer
    raise actors.StoreError(f"it did not answer within {_SECONDS_TO_READ:g} s")


def _problem(error: HTTPException | actors.ActorsError, request: Request, access: Access) -> Page:
    if isinstance(error, HTTPException):
        status, text = error.code or 400, error.description
    elif isinstance(error, actors.StoreError):
        # A database's own message may quote a row.
        status, text = 503, str(error) if access.payloads else ""
    else:
        status = 404 if isinstance(error, actors.JobNotFound) else 400
        text = render.upper_first(str(error))
    values = {"status": status, "title": HTTP_STATUS_CODES[status], "text": text}
    return Page("problem.html", values | {"may_retry": request.method != "POST"}, status)
