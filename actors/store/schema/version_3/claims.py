"""What workers keep their outlooks by, and the trials of jobs that may crash them."""

from actors.store.schema.changes import Change

CHANGES: list[Change] = [
    # Its rows matter only to running workers, and there are none.
    "DROP TABLE actors_key_news",
    # Jobs that have become ready and keys that are freed, kept for a minute: see store/news.py.
    """CREATE TABLE actors_news (
        id {serial},
        stamp bigint NOT NULL,
        heard_by bigint NOT NULL,
        first_id bigint,
        ready text NOT NULL,
        freed text NOT NULL
    )""",
    "CREATE INDEX actors_news_by_stamp ON actors_news (stamp)",
    # See limits/running.py.
    "DROP INDEX IF EXISTS actors_running_keys",
    "DROP INDEX IF EXISTS actors_running_costs",
    """CREATE INDEX actors_running_unusual ON actors_jobs (task, started_at)
        WHERE (state <> 'running') IS FALSE
            AND (key <> '' OR costs IS NOT NULL OR charged IS NOT NULL)""",
    # See jobs/crashes.py. A job that has had three crashes already goes on trial at its next.
    "ALTER TABLE actors_jobs ADD COLUMN company integer",
    "ALTER TABLE actors_jobs ADD COLUMN watch double precision",
]
