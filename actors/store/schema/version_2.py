"""Version 2 only adds tables, so 0.1.0 goes on working beside it."""

STATEMENTS = [
    # Versions that older releases can live with are recorded here, and not in actors_meta.
    "CREATE TABLE actors_migrations (version integer PRIMARY KEY)",
    # The latest commit of each connection to PostgreSQL: see drivers/postgres/receipts.py.
    """CREATE TABLE actors_receipts (
        writer bigint PRIMARY KEY,
        serial bigint NOT NULL,
        at double precision NOT NULL,
        ids text
    )""",
    # The steps, sleeps, receives and calls of workflows: see model/steps.py.
    """CREATE TABLE actors_steps (
        job_id bigint NOT NULL,
        phase smallint NOT NULL,
        name text {collate} NOT NULL,
        turn integer NOT NULL,
        ordinal integer NOT NULL,
        kind text NOT NULL,
        state text {collate} NOT NULL,
        began_at double precision NOT NULL,
        due_at double precision,
        ended_at double precision,
        signal text,
        first_child bigint,
        last_child bigint,
        children_left integer,
        child_ids text,
        value text,
        PRIMARY KEY (job_id, phase, name, turn)
    ) {clustered}""",
    "CREATE INDEX actors_steps_awaited ON actors_steps (job_id) WHERE state = 'awaited'",
    """CREATE INDEX actors_steps_due ON actors_steps (due_at)
        WHERE state = 'awaited' AND due_at IS NOT NULL""",
    """CREATE INDEX actors_steps_calls ON actors_steps (job_id, last_child)
        WHERE last_child IS NOT NULL""",
    """CREATE TABLE actors_signals (
        id {serial},
        job_id bigint NOT NULL,
        taken smallint NOT NULL DEFAULT 0,
        sent_at double precision NOT NULL,
        name text {collate} NOT NULL,
        unique_key text {collate},
        value text
    )""",
    "CREATE INDEX actors_signals_by_name ON actors_signals (job_id, name, taken, id)",
    """CREATE UNIQUE INDEX actors_signals_unique ON actors_signals (job_id, unique_key)
        WHERE unique_key IS NOT NULL""",
    """CREATE TABLE actors_followups (
        id {serial},
        job_id bigint NOT NULL,
        kind text NOT NULL
    )""",
]
TABLES = [
    "actors_migrations",
    "actors_receipts",
    "actors_steps",
    "actors_signals",
    "actors_followups",
]
