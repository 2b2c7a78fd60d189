"""From what the user has typed to the view that shows its matches."""

from actors.dashboard.prompt import Prompt
from actors.dashboard.views.base import View
from actors.dashboard.views.job_lists import JobList, Matches
from actors.ops.jobs import read_search, read_typed

_HELP = 'An id, key, tag or part of an error; or as in: state=dead tag=eu error="timed out"'


def prompt() -> Prompt[View]:
    return Prompt("Search", _HELP, _search)


def _search(text: str) -> View:
    search = read_search(text)
    if search.is_spelt_out:
        return JobList(read_typed(search.filters[0]))
    if search.job_id:
        nothing = f"No job has the id, key or tag {text}. For errors, search for error={text}"
        return Matches(search.filters, nothing, search.job_id)
    return Matches(search.filters, f"No job has the key, tag or error {text!r}.")
