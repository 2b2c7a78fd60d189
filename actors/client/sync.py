"""Enqueueing from code that has no event loop."""

import functools
from collections.abc import Iterable
from typing import Any

import cattrs

from actors.client.options import Headers, check_headers, codec_for
from actors.store.drivers import callers
from actors.store.drivers.urls import check_schema
from actors.store.jobs.enqueue import enqueue
from actors.tasks.call import Call, list_calls, prepare

# A codec takes milliseconds to build, which would be spent inside the caller's transaction.
_cached_codec = functools.lru_cache(maxsize=8)(codec_for)


def enqueue_on(
    connection: Any,
    calls: Iterable[Call[Any]],
    converter: cattrs.Converter | None = None,
    schema: str | None = None,
    headers: Headers | None = None,
) -> list[int]:
    """Store calls in the transaction of a sqlite3 or psycopg connection, and return their ids.

    This blocks, and needs no event loop. The jobs exist once that transaction commits.
    """
    jobs = prepare(list_calls(calls), _cached_codec(converter), check_headers(headers))
    if not jobs:
        return []
    ids = callers.run(connection, check_schema(schema), functools.partial(enqueue, jobs=jobs))
    return list(map(int, ids))
