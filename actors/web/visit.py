"""One request, as a page sees it, and what a page gives back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlencode

from werkzeug.datastructures import MultiDict
from werkzeug.exceptions import BadRequest, Forbidden

import actors
from actors.ops import jobs
from actors.web.access import Access


class Page(NamedTuple):
    template: str
    values: Mapping[str, Any]
    status: int = 200


class Redirect(NamedTuple):
    to: str
    """Like every address here, it is relative to the site's root."""


class Text(NamedTuple):
    text: str


Answer = Page | Redirect | Text


def address(path: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}{'&' if '?' in path else '?'}{urlencode(given)}" if given else path


@dataclass
class Visit:
    client: actors.Client
    access: Access
    query: "MultiDict[str, str]"
    form: Mapping[str, str] | None
    """None unless it is a post."""

    def given(self, *names: str) -> dict[str, str]:
        """The parameters that are not empty. Any other is refused: it may be a misspelt filter."""
        for name, values in self.query.lists():
            if name not in (*names, "done"):
                known = f"It takes {', '.join(names)}." if names else "It takes none."
                raise BadRequest(f"This page has no parameter {name[:80]!r}. {known}")
            if len(values) > 1:
                raise BadRequest(f"The parameter {name!r} is given more than once.")
        return {name: self.query[name] for name in names if self.query.get(name)}

    def required(self, name: str) -> str:
        if not (text := self.query.get(name)):
            raise BadRequest(f"The parameter {name!r} is missing.")
        return text

    def number(self, name: str) -> int | None:
        if not (text := self.query.get(name)):
            return None
        if not re.fullmatch("[0-9]{1,18}", text):
            raise BadRequest(f"The parameter {name!r} must be a whole number.")
        return int(text)

    def required_number(self, name: str) -> int:
        self.required(name)
        return self.number(name) or 0

    def filters(self, given: Mapping[str, str]) -> dict[str, Any]:
        """For the client, from those of the parameters that are filters."""
        if "error" in given:
            self.need_payloads("search the text of errors")
        try:
            return jobs.read_typed({name: given[name] for name in jobs.FILTERS if name in given})
        except ValueError as error:
            raise BadRequest(str(error)) from None

    def need_payloads(self, purpose: str) -> None:
        if not self.access.payloads:
            raise Forbidden(f"You may not see payloads, and so cannot {purpose}.")
