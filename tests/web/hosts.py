"""Applications that mount the page under /ops/jobs: python -m tests.web.hosts HOST URL

Each prints its port. /login/NAME makes the browser one of `USERS`.
"""

import socket
import sys
from urllib.parse import urlsplit

import uvicorn

import actors.web
from actors.web import Access

PREFIX = "/ops/jobs"
USERS = {
    "viewer": Access("viewer"),
    "reader": Access("reader", payloads=True),
    "operator": Access("operator", actions=True),
    "admin": Access("admin<i>", payloads=True, actions=True),
}


def by_cookie(request):
    return USERS.get(request.cookies.get("user"))


def serve_asgi(app):
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off")).run([listener])


def serve_wsgi(app):
    from werkzeug.serving import make_server

    server = make_server("127.0.0.1", 0, app, threaded=True)
    print(server.port, flush=True)
    server.serve_forever()


def fastapi(url):
    from fastapi import FastAPI, Response

    app = FastAPI()

    @app.get("/login/{name}")
    def log_in(name: str, response: Response):
        response.set_cookie("user", name)

    async def who(request):
        assert request.scope["app"] is app
        return by_cookie(request)

    app.mount(PREFIX, actors.web.asgi_app(url, authorize=who))
    serve_asgi(app)


def flask(url):
    from flask import Flask
    from werkzeug.middleware.dispatcher import DispatcherMiddleware

    app = Flask(__name__)

    @app.get("/login/<name>")
    def log_in(name):
        return "", {"Set-Cookie": f"user={name}; Path=/"}

    def who(request):
        assert request.environ["SCRIPT_NAME"] == PREFIX
        return by_cookie(request)

    serve_wsgi(DispatcherMiddleware(app, {PREFIX: actors.web.wsgi_app(url, authorize=who)}))


def django(url):
    """Under ASGI on SQLite, and under WSGI on PostgreSQL."""
    import django
    from django.conf import settings

    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": url}
    database["OPTIONS"] = {"transaction_mode": "IMMEDIATE"}
    if is_postgres := url.startswith("postgres"):
        parts = urlsplit(url)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.path[1:]}
        database |= {"USER": parts.username, "PASSWORD": parts.password}
        database |= {"HOST": parts.hostname, "PORT": parts.port}
    apps = [f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")]
    settings.configure(
        ALLOWED_HOSTS=["127.0.0.1"],
        DATABASES={"default": database | {"ATOMIC_REQUESTS": True}},
        INSTALLED_APPS=[*apps, "actors.integrations.django"],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.middleware.common.CommonMiddleware",
            "django.middleware.csrf.CsrfViewMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ],
        ROOT_URLCONF=__name__,
        SECRET_KEY="test",
    )
    django.setup()

    from django.contrib import auth
    from django.contrib.auth.models import Permission, User
    from django.core.asgi import get_asgi_application
    from django.core.management import call_command
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse
    from django.urls import include, path

    def log_in(request, name):
        access = USERS.get(name)
        user, _ = User.objects.get_or_create(username=access.user if access else name)
        if access:
            rights = {
                "view_jobs": True,
                "view_payloads": access.payloads,
                "steer_jobs": access.actions,
            }
            user.user_permissions.set(
                Permission.objects.filter(codename__in=filter(rights.get, rights))
            )
        auth.login(request, user)
        return HttpResponse()

    global urlpatterns
    urlpatterns = [
        path("login/<name>", log_in),
        path(f"{PREFIX[1:]}/", include("actors.integrations.django.urls")),
    ]
    call_command("migrate", verbosity=0)
    serve_wsgi(get_wsgi_application()) if is_postgres else serve_asgi(get_asgi_application())


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
