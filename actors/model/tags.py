"""Tags: strings that a job is found by, and that its children inherit.

A job's row has them as JSON. `actors_tags` repeats them, a row each, for finding.
"""

import json
from collections.abc import Iterable, Mapping

from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.work import NewJob

MAX_TAGS = 32


def write_tags(option: str, value: object) -> str | None:
    """The tags that a user gave, as JSON and each once."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        validation.refuse(option, value, 'give a list of strings, as in tags=["customer:7"]')
    tags = list(dict.fromkeys(validation.name("tag", each) for each in value))
    if len(tags) > MAX_TAGS:
        raise ConfigError(f"a job has at most {MAX_TAGS} tags, inherited ones too, not {len(tags)}")
    return json.dumps(tags) if tags else None


def read_tags(text: str | None) -> list[str]:
    tags: list[str] = json.loads(text) if text else []
    return tags


def inherit(children: list[NewJob], parents_tags: str | None) -> list[NewJob]:
    """The children, with their parent's tags ahead of their own."""
    if not (inherited := read_tags(parents_tags)):
        return children
    merged = {
        own: write_tags("tags", [*inherited, *read_tags(own)])
        for own in {child.placement.tags for child in children}
    }
    return [
        NewJob(each._replace(tags=merged[each.tags]), arguments, needs)
        for each, arguments, needs in children
    ]
