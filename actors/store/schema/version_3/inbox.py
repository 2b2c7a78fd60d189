"""`actors_inbox`, and what workers declare of their tasks. The inbox is a published format."""

from actors.store.schema.changes import Change, only_on

ROUTE = """(
    CASE WHEN coalesce(signal, '') = '' AND length(task) <= 255 THEN CAST(task AS text) ELSE '' END
)"""
"""The task that a worker must know to take a row. Any worker takes a signal, or a row with none."""

CHANGES: list[Change] = [
    # No column has a check, since a bad row must not fail the transaction of a trigger's table.
    """CREATE TABLE actors_inbox (
        id {serial},
        task text {collate},
        arguments text,
        key text {collate},
        unique_key text {collate},
        queue text {collate},
        priority bigint,
        run_at text,
        tags text,
        job_id bigint,
        signal text,
        stamp bigint NOT NULL DEFAULT 0
    ) {hot}""",
    f"CREATE INDEX actors_inbox_routes ON actors_inbox ({ROUTE}, {{place}})",
    # The writer's transaction: see drivers/postgres/committed.py.
    only_on(
        "postgres",
        "ALTER TABLE actors_inbox ALTER COLUMN stamp SET DEFAULT txid_current()",
        "CREATE INDEX actors_inbox_stamps ON actors_inbox (stamp)",
    ),
    # A row for each name that a task goes by: see store/declared_tasks.py.
    """CREATE TABLE actors_tasks (
        name text {collate} PRIMARY KEY,
        task text {collate} NOT NULL,
        queue text {collate} NOT NULL,
        retention text
    ) {clustered}""",
    "ALTER TABLE actors_schedules ADD COLUMN left_code smallint NOT NULL DEFAULT 0",
]
