"""The web page: mount it in an application, or serve it with `actors web`."""

from actors.integrations import needs_extra

with needs_extra("web"):
    from actors.web.access import Access, Request
    from actors.web.asgi import asgi_app
    from actors.web.wsgi import wsgi_app

__all__ = ["Access", "Request", "asgi_app", "wsgi_app"]
