"""Finding jobs by the text of an error.

A history is stored as JSON, tracebacks included. So the database only narrows the search to the
histories that hold the text somewhere, and those are then read.
"""

import json
import re
from collections.abc import Sequence

from actors.model import history
from actors.store.jobs.find import split_by_size
from actors.store.sql.operation import Operation

# Both databases spell this alike, and it takes no character for a wildcard.
MAY_MATCH = "errors IS NOT NULL AND (:error = '' OR replace(errors, :error, '') <> errors)"
_HISTORIES = "SELECT id, errors FROM actors_jobs WHERE id IN :ids ORDER BY id DESC"


def stored_part(text: str) -> str:
    """A part of the text as it is stored. The colon of "Type: message" is not."""
    longest = max(re.split(r": |:$|^ ", text), key=len)
    return json.dumps(longest)[1:-1]


def keep_matching(ids: Sequence[int], text: str) -> Operation[list[int]]:
    """Those of these jobs that have an error with this text in it, newest first."""
    matching = []
    for some in (yield from split_by_size(ids, "{end_size}")):
        for job_id, errors in (yield _HISTORIES, {"ids": some}):
            if any(text in str(error) for error in history.read(errors)):
                matching.append(job_id)
    return matching
