"""From what the user has typed to the view that shows its matches."""

import re

import actors
from actors.dashboard.prompt import Prompt, read_settings
from actors.dashboard.views.base import View
from actors.dashboard.views.job_lists import JobList, Matches

_FILTERS = ("key", "tag", "error", "task", "queue", "state", "unique_key")
_HELP = 'An id, key, tag or part of an error; or as in: state=dead tag=eu error="timed out"'


def prompt() -> Prompt[View]:
    return Prompt("Search", _HELP, _search)


def _search(text: str) -> View:
    if text.startswith(tuple(f"{name}=" for name in _FILTERS)):
        filters = read_settings(text, _FILTERS)
        if filters.get("state") not in (None, *actors.State):
            raise ValueError(f"The states are {', '.join(actors.State)}.")
        return JobList(filters)
    exact = [{"key": text}, {"tag": text}]
    if re.fullmatch("[0-9]{1,18}", text):
        # An id should come up at once, and looking through errors may read every job.
        nothing = f"No job has the id, key or tag {text}. For errors, search for error={text}"
        return Matches(exact, nothing, int(text))
    return Matches([*exact, {"error": text}], f"No job has the key, tag or error {text!r}.")
