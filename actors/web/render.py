"""Templates, the filters that they use, and the static files."""

import functools
import hashlib
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape
from rich.filesize import decimal
from werkzeug import Response
from werkzeug.exceptions import NotFound

import actors
from actors.ops import figures, holds, jobs, limits, schedules, workers
from actors.ops.targets import Scope
from actors.spelling import plural
from actors.web.access import Access
from actors.web.visit import address

_STATIC = {"style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}
# Control characters show as nothing, and these others would turn the text round them about.
_UNSHOWABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_JOB_OR_TIME = re.compile(r"\b[Jj]ob (\d+)\b|(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) UTC", re.ASCII)


@functools.cache
def _read_static(name: str) -> bytes:
    return resources.files("actors.web").joinpath("static", name).read_bytes()


@functools.cache
def _static_address(name: str) -> str:
    """It changes with the file, so that browsers may keep it for good."""
    return address(f"static/{name}", v=hashlib.sha256(_read_static(name)).hexdigest()[:8])


def static_file(name: str) -> Response:
    if name not in _STATIC:
        raise NotFound
    headers = {"Cache-Control": "private, max-age=31536000, immutable"}
    return Response(_read_static(name), 200, headers, _STATIC[name])


def _showable(value: object) -> object:
    """Every value in a template passes through this, and is then escaped."""
    if value is None:
        return ""
    if not isinstance(value, str):
        return value
    # As JSON writes them, so that arguments can be edited and sent back.
    shown = _UNSHOWABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", value)
    return Markup(shown) if isinstance(value, Markup) else shown


def _time(at: datetime, text: str | None = None, style: str = "full") -> Markup:
    """The script shows it in the viewer's zone."""
    at = at.astimezone(UTC)
    form = Markup('<time datetime="{:%Y-%m-%dT%H:%M:%SZ}" data-as="{}">{}</time>')
    return form.format(at, style, text or f"{at:%Y-%m-%d %H:%M:%S} UTC")


def _ago(at: datetime) -> Markup:
    now = datetime.now(UTC)
    text = "now" if abs((at - now).total_seconds()) < 1 else figures.relative(at, now)
    return _time(at, text, "ago")


@jinja2.pass_context
def _sentence(context: jinja2.runtime.Context, text: str) -> Markup:
    """One of the runtime's sentences, with links to its jobs and its times in the viewer's zone."""

    def mark(found: re.Match[str]) -> str:
        if found[1]:
            return Markup('<a href="{}jobs/{}">{}</a>').format(context["root"], found[1], found[0])
        return Markup('<time datetime="{}Z" data-as="full">{}</time>').format(
            found[2].replace(" ", "T"), found[0]
        )

    return Markup(_JOB_OR_TIME.sub(mark, str(escape(text))))


@jinja2.pass_context
def _link(context: jinja2.runtime.Context, path: str, /, **query: object) -> str:
    return f"{context['root']}{address(path, **query)}"


def upper_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("actors.web"),
        autoescape=True,
        finalize=_showable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "ago": _ago,
        "time": _time,
        "sentence": _sentence,
        "cut": _cut,
        "upper_first": upper_first,
        "exact": "{:,}".format,
        "number": figures.number,
        "span": figures.span,
        "json": figures.json_text,
        "plural": plural,
        "size": functools.partial(decimal, precision=0),
        "meaning": holds.meaning,
        "bounds": limits.bounds,
        "fullest_use": limits.fullest_use,
        "timing": schedules.timing,
        "source": schedules.source,
        "status": workers.status,
    }
    environment.tests["of_attempt"] = jobs.is_of_attempt
    environment.globals |= {
        "link": _link,
        "address": address,
        "static": _static_address,
        "states": list(actors.State),
        "LimitRef": limits.LimitRef,
        "Scope": Scope,
    }
    return environment


def page(template: str, values: Mapping[str, Any], root: str, access: Access, path: str) -> bytes:
    shared = {"root": root, "access": access, "section": path.split("/")[1], "notices": []}
    html = _templates().get_template(template).render(shared | dict(values))
    return html.encode(errors="backslashreplace")
