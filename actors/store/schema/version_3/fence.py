"""Shutting out the processes of older releases that had the database open before the upgrade.

They check the version only when they open it or enqueue. Each of their other writes names a column
that this version renames, and so fails. Unlike a trigger, that costs later writes nothing.
"""

from actors.store.schema.changes import Change

CHANGES: list[Change] = [
    # Every change of a job's state is counted.
    "ALTER TABLE actors_counts RENAME COLUMN shard TO writer",
    # A cancel of a running job changes no state, but reads the whole row.
    "ALTER TABLE actors_jobs RENAME COLUMN has_abort TO has_abort_function",
    "ALTER TABLE actors_limits RENAME COLUMN paused TO is_paused",
    "ALTER TABLE actors_workers RENAME COLUMN started_at TO joined_at",
    # The leases that are left have run out. One that was only frozen must not renew its own.
    "UPDATE actors_workers SET lease = 0",
    # An unfinished copy has rows in tables that are gone, so it starts over.
    "UPDATE actors_copies SET id = '', place = NULL WHERE side = 'target' AND finished = 0",
]
