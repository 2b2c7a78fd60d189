"""Version 2 only adds to version 1, so 0.1.0 goes on working beside it."""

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
    # What a job costs under named limits, and what its present attempt counts for, if not that.
    "ALTER TABLE actors_jobs ADD COLUMN costs text",
    "ALTER TABLE actors_jobs ADD COLUMN charged text",
    "ALTER TABLE actors_jobs ADD COLUMN ordered smallint",
    """CREATE INDEX actors_running_costs ON actors_jobs (task)
        WHERE state = 'running' AND (costs IS NOT NULL OR charged IS NOT NULL)""",
    # The first job of a key here is the one whose turn it is: see claim/ordered_keys.py.
    """CREATE INDEX actors_ordered ON actors_jobs (task, key, (
            CASE WHEN state = 'dead' THEN 0 WHEN state = 'running' THEN 1
                WHEN started_at IS NOT NULL THEN 2 ELSE 3 END
        ), {place}) WHERE ordered IS NOT NULL AND state <> 'completed' AND state <> 'cancelled'""",
    # What 0.1.0 could not read in actors_limits, for the same scopes.
    """CREATE TABLE actors_limit_details (
        key text {collate} NOT NULL,
        task text {collate} NOT NULL,
        queue text {collate} NOT NULL,
        has_key_overrides smallint NOT NULL DEFAULT 0,
        idle_at double precision NOT NULL DEFAULT 0,
        policy text,
        override text,
        usage text,
        PRIMARY KEY (key, task, queue)
    ) {clustered}""",
    """CREATE INDEX actors_limit_overrides ON actors_limit_details (queue, task)
        WHERE override IS NOT NULL""",
    # Keys that may have a job to start, kept for a minute.
    "CREATE TABLE actors_key_news (stamp bigint NOT NULL, news text NOT NULL)",
    "CREATE INDEX actors_key_news_by_stamp ON actors_key_news (stamp)",
    # Pending jobs that a running one is being stopped for: see preemption/reservations.py.
    """CREATE TABLE actors_preemptions (
        job_id bigint PRIMARY KEY,
        victim_id bigint NOT NULL,
        token bigint NOT NULL,
        due_at double precision NOT NULL
    )""",
    # For finding jobs: see search/sources.py.
    """CREATE INDEX actors_by_task ON actors_jobs (task, state, {place})
        WHERE (state = 'pending' OR state = 'running') IS FALSE""",
    "CREATE INDEX actors_by_key ON actors_jobs (key, {place}) WHERE (key = '') IS FALSE",
    """CREATE TABLE actors_tags (
        job_id bigint NOT NULL,
        tag text {collate} NOT NULL,
        PRIMARY KEY (job_id, tag)
    ) {clustered}""",
    "CREATE INDEX actors_by_tag ON actors_tags (tag, (job_id + 0))",
    # What 0.1.0 does not keep about a schedule.
    """CREATE TABLE actors_schedule_details (
        name text {collate} PRIMARY KEY,
        paused smallint NOT NULL DEFAULT 0,
        last_at double precision,
        last_job_id bigint,
        stored text,
        coded text
    )""",
    "CREATE INDEX actors_schedules_next ON actors_schedules (next_at)",
    # The latest lines that each job has logged: see jobs/logs.py.
    """CREATE TABLE actors_logs (
        job_id bigint NOT NULL,
        line bigint NOT NULL,
        token bigint NOT NULL,
        serial bigint NOT NULL,
        attempt integer NOT NULL,
        logged_at double precision NOT NULL,
        level text NOT NULL,
        message text NOT NULL,
        PRIMARY KEY (job_id, line)
    )""",
    # The marks of `actors copy`, on its source and its target: see copying/marks.py.
    """CREATE TABLE actors_copies (
        side text PRIMARY KEY,
        id text NOT NULL,
        other text NOT NULL,
        place text,
        finished smallint NOT NULL DEFAULT 0,
        writing smallint NOT NULL DEFAULT 0
    )""",
]
