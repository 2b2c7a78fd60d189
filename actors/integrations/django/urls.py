"""The web page, for Django's users: `path("jobs/", include("actors.integrations.django.urls"))`."""

import functools
from typing import Any

from django.conf import settings
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.urls import re_path
from django.views.decorators.csrf import csrf_exempt
from werkzeug.datastructures import Headers

from actors.integrations.django import client, database_url
from actors.web import Access, Request
from actors.web.site import MOST_BODY_BYTES, Site, reads_body

app_name = "actors"


@functools.lru_cache(maxsize=1)
def _site_for(url: str) -> Site:
    """A new one when the settings change, as in tests. A client closes once it is dropped."""
    return Site(client())


@csrf_exempt  # The page has its own guard against posts from other sites.
def page(request: HttpRequest, path: str = "") -> HttpResponse:
    user: Any = request.user
    if not user.is_authenticated:
        return redirect_to_login(request.get_full_path())
    if not user.has_perm("actors.view_jobs"):
        raise PermissionDenied
    access = Access(
        user.get_username(),
        payloads=user.has_perm("actors.view_payloads"),
        actions=user.has_perm("actors.steer_jobs"),
    )
    ours = Request(
        method=request.method or "GET",
        scheme=request.scheme or "http",
        prefix="",
        path=f"/{path}",
        query=request.META.get("QUERY_STRING", "").encode(errors="replace"),
        headers=Headers(list(request.headers.items())),
    )
    body = request.read(MOST_BODY_BYTES + 1) if reads_body(ours, access) else b""
    answer = _site_for(database_url()).respond(ours, access, body)
    return HttpResponse(answer.get_data(), status=answer.status_code, headers=dict(answer.headers))


# On SQLite, the request's transaction would hold the lock that our own connection waits for.
for _alias in settings.DATABASES:
    transaction.non_atomic_requests(_alias)(page)

urlpatterns = [re_path(r"^$", page, name="overview"), re_path(r"^(?P<path>.+)$", page, name="page")]
