"""Every table has a primary key, without which PostgreSQL refuses to change a published one."""

from actors.store.schema.changes import Change, only_on

CHANGES: list[Change] = [
    "DROP TABLE actors_migrations",
    only_on("postgres", "ALTER TABLE actors_meta ADD PRIMARY KEY (version)"),
    only_on(
        "sqlite",
        "ALTER TABLE actors_meta RENAME TO actors_old_meta",
        "CREATE TABLE actors_meta (version integer PRIMARY KEY, last_id bigint NOT NULL)",
        "INSERT INTO actors_meta SELECT version, last_id FROM actors_old_meta",
        "DROP TABLE actors_old_meta",
    ),
    # Its rows matter only to running workers, and there are none.
    "DROP TABLE actors_key_news",
    "CREATE TABLE actors_key_news (id {serial}, stamp bigint NOT NULL, news text NOT NULL)",
    "CREATE INDEX actors_key_news_by_stamp ON actors_key_news (stamp)",
]
