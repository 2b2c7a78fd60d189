"""What callers' transactions have to tell workers: see drivers/postgres/committed.py."""

from actors.store.schema.changes import Change

CHANGES: list[Change] = [
    """CREATE TABLE actors_wakeups (
        stamp bigint NOT NULL, topics text NOT NULL, PRIMARY KEY (stamp, topics))"""
]
