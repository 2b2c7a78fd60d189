"""What jobs emit: see `streams/head.py`."""

from actors.store.schema.changes import Change

CHANGES: list[Change] = [
    "CREATE TABLE actors_streams (job_id bigint PRIMARY KEY, head text NOT NULL)",
    """CREATE TABLE actors_stream_items (
        job_id bigint NOT NULL,
        number bigint NOT NULL,
        step text NOT NULL,
        resets_from bigint,
        turn bigint,
        bytes_so_far bigint NOT NULL,
        value text,
        PRIMARY KEY (job_id, number)
    ) {clustered}""",
]
