"""Tags: strings that a job is found by, and that its children inherit.

They are stored as a hidden header, which comes with a claim and costs other jobs nothing.
`actors_tags` repeats them, a row each, for finding.
"""

import json
from collections.abc import Iterable, Mapping

from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.steps import RESTARTS_HEADER
from actors.model.work import NewJob

MAX_TAGS = 32
TAGS_HEADER = "actors-tags"


def write_tags(option: str, value: object) -> str | None:
    """The tags that a user gave, as JSON and each once."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        validation.refuse(option, value, 'give a list of strings, as in tags=["customer:7"]')
    tags = list(dict.fromkeys(validation.name("tag", each) for each in value))
    if len(tags) > MAX_TAGS:
        raise ConfigError(f"a job has at most {MAX_TAGS} tags, inherited ones too, not {len(tags)}")
    return json.dumps(tags) if tags else None


def add_to_headers(headers: str | None, tags: str | None) -> str | None:
    return json.dumps(json.loads(headers or "{}") | {TAGS_HEADER: tags}) if tags else headers


def tags_in(headers: str | None) -> list[str]:
    tags: list[str] = json.loads(json.loads(headers).get(TAGS_HEADER, "[]")) if headers else []
    return tags


def visible_headers(headers: str | None) -> dict[str, str]:
    """The stored headers, less those that are the runtime's own."""
    stored = json.loads(headers) if headers else {}
    return {name: x for name, x in stored.items() if name not in (RESTARTS_HEADER, TAGS_HEADER)}


def inherit(children: list[NewJob], parents_headers: str | None) -> list[NewJob]:
    """The children, with their parent's tags ahead of their own."""
    if not (inherited := tags_in(parents_headers)):
        return children
    merged = {
        own: write_tags("tags", [*inherited, *json.loads(own or "[]")])
        for own in {child.placement.tags for child in children}
    }
    return [
        NewJob(each._replace(tags=merged[each.tags]), arguments, needs)
        for each, arguments, needs in children
    ]
