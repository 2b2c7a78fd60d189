"""Who is asking, and what they may see and do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from werkzeug.datastructures import Headers
from werkzeug.sansio.request import Request as BaseRequest

import actors


@dataclass(frozen=True)
class Access:
    """What `authorize` grants for one request. `user` is the name in the log of actions."""

    user: str
    payloads: bool = False
    """To see and search arguments, results, signals, streams, logs, headers and error text."""
    actions: bool = False
    """To change jobs, pauses, limits, schedules and workers."""

    def __post_init__(self) -> None:
        # A method that was not called, or the text "false", must not grant a right.
        for right in ("payloads", "actions"):
            if not isinstance(value := getattr(self, right), bool):
                raise actors.ConfigError(f"Access: {right} must be True or False, not {value!r}")


class Request(BaseRequest):
    """What `authorize` gets: `headers`, `cookies`, and the host's own `scope` or `environ`."""

    def __init__(
        self,
        *,
        method: str,
        scheme: str,
        prefix: str,
        path: str,
        query: bytes,
        headers: Headers,
        scope: Mapping[str, Any] | None = None,
        environ: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(method, scheme, None, prefix, path, query, headers, None)
        self.scope = scope
        self.environ = environ
        self.lacks_final_slash = not path

    @property
    def is_cross_site(self) -> bool:
        """Browsers send one of these headers with every post, and no page can forge either."""
        if site := self.headers.get("Sec-Fetch-Site"):
            return site not in ("same-origin", "none")
        if (origin := self.headers.get("Origin")) is None:
            return False
        forwarded = self.headers.get("X-Forwarded-Host", "").partition(",")[0].strip()
        hosts = {self.headers.get("Host", "").lower(), forwarded.lower()} - {""}
        try:
            return urlsplit(origin).netloc.lower() not in hosts
        except ValueError:
            return True


def check_authorize(authorize: object) -> None:
    if not callable(authorize):
        raise actors.ConfigError(
            "authorize must be a function of the request, which returns None or an "
            "actors.web.Access(user, payloads=False, actions=False)"
        )


def granted(answer: object) -> Access | None:
    if answer is None or isinstance(answer, Access):
        return answer
    raise actors.ConfigError(
        f"authorize returned a {type(answer).__name__}; return None, or an actors.web.Access"
    )
