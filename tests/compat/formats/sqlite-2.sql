BEGIN TRANSACTION;
CREATE TABLE actors_counts (
        queue text  NOT NULL,
        task text  NOT NULL,
        shard bigint NOT NULL,
        scheduled bigint NOT NULL, blocked bigint NOT NULL, pending bigint NOT NULL, running bigint NOT NULL, waiting bigint NOT NULL, completed bigint NOT NULL, dead bigint NOT NULL, cancelled bigint NOT NULL,
        PRIMARY KEY (queue, task, shard)
    ) WITHOUT ROWID;
INSERT INTO "actors_counts" VALUES('default','double',0,1,1,0,1,0,2,1,1);
INSERT INTO "actors_counts" VALUES('default','total',0,0,0,0,0,1,0,0,0);
INSERT INTO "actors_counts" VALUES('paused','double',0,0,0,2,0,0,0,0,0);
CREATE TABLE actors_edges (
        job_id bigint NOT NULL,
        needs bigint NOT NULL,
        strict smallint NOT NULL,
        met smallint NOT NULL,
        checked smallint NOT NULL,
        PRIMARY KEY (job_id, needs)
    ) WITHOUT ROWID;
INSERT INTO "actors_edges" VALUES(10,4,1,0,1);
CREATE TABLE actors_jobs (
        id INTEGER PRIMARY KEY,
        run_at double precision NOT NULL,
        rank integer NOT NULL,
        crashes smallint NOT NULL DEFAULT 0,
        superseded smallint NOT NULL DEFAULT 0,
        state text  NOT NULL,
        queue text  NOT NULL,
        task text  NOT NULL,
        key text  NOT NULL,
        token bigint,
        finished_at double precision,
        expires_at double precision,
        parent_id bigint,
        unique_key text ,
        verdict text,
        created_at double precision NOT NULL,
        started_at double precision,
        scheduled_for double precision,
        timeout double precision,
        root_id bigint,
        first_child bigint,
        children integer,
        children_left integer,
        children_failed integer,
        failures integer NOT NULL DEFAULT 0,
        phase smallint NOT NULL DEFAULT 0,
        optional smallint NOT NULL,
        fail_fast smallint NOT NULL,
        has_finalize smallint,
        has_abort smallint,
        progress text,
        headers text,
        errors text,
        result text,
        arguments text NOT NULL
    );
INSERT INTO "actors_jobs" VALUES(1,1698947866.1405754,0,0,0,'completed','default','double','acme',NULL,1698947866.1464329,NULL,NULL,NULL,NULL,1698947866.1405754,1698947866.1422975,1698947866.1405754,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,'2','{"order":{"number":1,"due":"2026-01-01"}}');
INSERT INTO "actors_jobs" VALUES(2,1698947866.1405754,0,0,0,'dead','default','double','acme',NULL,1698947866.1464329,NULL,NULL,NULL,'dead',1698947866.1405754,1698947866.1422975,1698947866.1405754,NULL,NULL,NULL,NULL,NULL,NULL,1,0,0,1,NULL,NULL,NULL,NULL,'["GiveUp","no stock","Traceback (most recent call last):\n  File \"tasks.py\", line 7, in double\n    if order.number==2: raise actors.GiveUp(\"no stock\")\nGiveUp: no stock\n",1,0,1698947866.146]',NULL,'{"order":{"number":2,"due":"2026-01-02"}}');
INSERT INTO "actors_jobs" VALUES(3,1698947966.1405754,0,0,0,'cancelled','default','double','acme',NULL,1698947866.1449742,NULL,NULL,NULL,'cancelled',1698947866.1405754,NULL,1698947966.1405754,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,'["Cancelled","it was cancelled on request","",0,0,1698947866.145]',NULL,'{"order":{"number":3,"due":"2026-01-03"}}');
INSERT INTO "actors_jobs" VALUES(4,1698947866.1405754,0,0,0,'running','default','double','acme',68719476743,NULL,NULL,NULL,NULL,NULL,1698947866.1405754,1698947866.1491816,1698947866.1405754,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,'[1, 2, "halfway"]',NULL,NULL,NULL,'{"order":{"number":4,"due":"2026-01-04"}}');
INSERT INTO "actors_jobs" VALUES(5,1698947866.1405754,0,0,0,'waiting','default','total','',NULL,NULL,NULL,NULL,NULL,NULL,1698947866.1405754,1698947866.1422975,1698947866.1405754,NULL,NULL,6,2,1,0,0,1,0,1,1,0,NULL,NULL,NULL,'100','{}');
INSERT INTO "actors_jobs" VALUES(6,1698947866.1464329,0,0,0,'completed','default','double','acme',NULL,1698947866.1506205,NULL,5,NULL,NULL,1698947866.1464329,1698947866.1491816,NULL,NULL,5,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,'18','{"order":{"number":9,"due":"2026-01-09"}}');
INSERT INTO "actors_jobs" VALUES(7,1698947866.1464329,0,0,0,'pending','paused','double','acme',NULL,NULL,NULL,5,NULL,NULL,1698947866.1464329,NULL,NULL,NULL,5,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"order":{"number":10,"due":"2026-01-10"}}');
INSERT INTO "actors_jobs" VALUES(8,1698947967.1473222,0,0,0,'scheduled','default','double','acme',NULL,NULL,NULL,NULL,NULL,NULL,1698947867.1473222,NULL,1698947967.1473222,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"order":{"number":5,"due":"2026-01-05"}}');
INSERT INTO "actors_jobs" VALUES(9,1698947867.1473222,0,0,0,'pending','paused','double','acme',NULL,NULL,NULL,NULL,'six',NULL,1698947867.1473222,NULL,1698947867.1473222,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,'{"trace": "1"}',NULL,NULL,'{"order":{"number":6,"due":"2026-01-06"}}');
INSERT INTO "actors_jobs" VALUES(10,1698947867.1473222,0,0,0,'blocked','default','double','acme',NULL,NULL,NULL,NULL,NULL,NULL,1698947867.1473222,NULL,1698947867.1473222,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"order":{"number":7,"due":"2026-01-07"}}');
CREATE TABLE actors_limits (
        key text  NOT NULL,
        task text  NOT NULL,
        queue text  NOT NULL,
        paused smallint NOT NULL DEFAULT 0,
        idle_at double precision NOT NULL DEFAULT 0,
        policy text,
        usage text,
        PRIMARY KEY (key, task, queue)
    ) WITHOUT ROWID;
INSERT INTO "actors_limits" VALUES('','','paused',1,0.0,NULL,NULL);
INSERT INTO "actors_limits" VALUES('','double','',0,1698947866.1854973,'{"limits": {"rate": {"text": "100/s", "burst": 0, "count": 100.0, "period": 1.0}, "cap": 0, "budget": null, "breaker": null}, "per_key": {"rate": null, "cap": 2, "budget": null, "breaker": null}, "lifo": false, "weight": 1}','[0.0, 1698947866.1854973, 1698947866.1491816, 0.0, [], 0.0, []]');
CREATE TABLE actors_meta (version integer NOT NULL, last_id bigint NOT NULL);
INSERT INTO "actors_meta" VALUES(1,0);
CREATE TABLE actors_schedules (
        name text  PRIMARY KEY,
        ticks text NOT NULL,
        next_at double precision NOT NULL
    ) WITHOUT ROWID;
INSERT INTO "actors_schedules" VALUES('yearly','0 0 1 1 * in UTC',1730297600.0);
CREATE TABLE actors_workers (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        started_at double precision NOT NULL,
        heartbeat_at double precision NOT NULL,
        lease double precision NOT NULL,
        profile text NOT NULL,
        report text
    );
INSERT INTO "actors_workers" VALUES(1,1698947866.1360564,1698947867.3594697,0.5,'{"name": "host:1", "concurrency": 100, "tasks": ["double", "total"], "queues": null}','{"succeeded": 3, "failed": 1, "wait_times": [0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749], "run_times": [3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472], "running": 1, "pressure": {}, "min_priority": null, "actors": {"rate limiter": [0, 1000, 0], "scheduler": [0, 1000, 0], "dispatcher": [0, 1000, 2], "finalizer": [0, 1000, 1]}}');
CREATE INDEX actors_ready ON actors_jobs (queue, task, rank, key, id) WHERE state = 'pending' AND crashes < 2;
CREATE INDEX actors_suspects ON actors_jobs (queue, task) WHERE state = 'pending' AND crashes >= 2;
CREATE INDEX actors_running ON actors_jobs (token) WHERE state = 'running';
CREATE INDEX actors_running_keys ON actors_jobs (task, key) WHERE state = 'running' AND key <> '';
CREATE INDEX actors_stopping ON actors_jobs (verdict) WHERE state = 'running' AND verdict IS NOT NULL;
CREATE INDEX actors_scheduled ON actors_jobs (run_at) WHERE state = 'scheduled';
CREATE INDEX actors_expiring ON actors_jobs (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX actors_parked ON actors_jobs (state, id) WHERE (state = 'dead' OR state = 'cancelled' OR state = 'waiting' OR state = 'blocked');
CREATE INDEX actors_children ON actors_jobs (parent_id, id) WHERE parent_id IS NOT NULL;
CREATE UNIQUE INDEX actors_unique ON actors_jobs (unique_key, task, key) WHERE unique_key IS NOT NULL AND finished_at IS NULL AND superseded = 0;
CREATE INDEX actors_edges_needs ON actors_edges (needs, met);
CREATE INDEX actors_edges_open ON actors_edges (job_id, met) WHERE met = 0;
CREATE INDEX actors_edges_unchecked ON actors_edges (checked) WHERE checked = 0;
CREATE TABLE actors_migrations (version integer PRIMARY KEY);
INSERT INTO "actors_migrations" VALUES(2);
CREATE TABLE actors_receipts (
        writer bigint PRIMARY KEY,
        serial bigint NOT NULL,
        at double precision NOT NULL,
        ids text
    );
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('actors_workers',1);
CREATE TABLE actors_steps (
        job_id bigint NOT NULL,
        phase smallint NOT NULL,
        name text  NOT NULL,
        turn integer NOT NULL,
        ordinal integer NOT NULL,
        kind text NOT NULL,
        state text  NOT NULL,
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
    ) WITHOUT ROWID;
CREATE INDEX actors_steps_awaited ON actors_steps (job_id) WHERE state = 'awaited';
CREATE INDEX actors_steps_due ON actors_steps (due_at)
        WHERE state = 'awaited' AND due_at IS NOT NULL;
CREATE INDEX actors_steps_calls ON actors_steps (job_id, last_child)
        WHERE last_child IS NOT NULL;
CREATE TABLE actors_signals (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        job_id bigint NOT NULL,
        taken smallint NOT NULL DEFAULT 0,
        sent_at double precision NOT NULL,
        name text  NOT NULL,
        unique_key text ,
        value text
    );
CREATE INDEX actors_signals_by_name ON actors_signals (job_id, name, taken, id);
CREATE UNIQUE INDEX actors_signals_unique ON actors_signals (job_id, unique_key)
        WHERE unique_key IS NOT NULL;
CREATE TABLE actors_followups (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        job_id bigint NOT NULL,
        kind text NOT NULL
    );
INSERT INTO "actors_jobs" VALUES(11,1699041539.043642,0,0,0,'waiting','flows','flow','',NULL,NULL,NULL,NULL,NULL,NULL,1699041539.043642,1699041539.049972,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":1}');
INSERT INTO "actors_jobs" VALUES(12,1699041539.043642,0,0,0,'waiting','flows','flow','',NULL,NULL,NULL,NULL,NULL,NULL,1699041539.043642,1699041539.049972,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":2}');
INSERT INTO "actors_jobs" VALUES(13,1699041539.043642,0,0,0,'waiting','flows','flow','',NULL,NULL,NULL,NULL,NULL,NULL,1699041539.043642,1699041539.049972,NULL,NULL,NULL,NULL,NULL,1,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":3}');
INSERT INTO "actors_jobs" VALUES(14,1699041539.043642,0,0,0,'running','flows','flow','',68719476737,NULL,NULL,NULL,NULL,NULL,1699041539.043642,1699041539.049972,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":4}');
INSERT INTO "actors_jobs" VALUES(15,1699041539.043642,0,0,0,'waiting','flows','flow','',NULL,NULL,NULL,NULL,NULL,NULL,1699041539.043642,1699041539.049972,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":5}');
INSERT INTO "actors_jobs" VALUES(16,1699041539.073567,0,0,0,'dead','flows','flow','',NULL,1699041539.078479,NULL,NULL,NULL,'dead',1699041539.043642,1699041539.073567,NULL,NULL,NULL,NULL,NULL,0,NULL,1,0,0,1,NULL,NULL,NULL,NULL,'["JobFailed","job 18 (label) is dead: GiveUp: no ink","",1,0,1699041539.078]',NULL,'{"number":6}');
INSERT INTO "actors_jobs" VALUES(17,1699041539.069438,0,0,0,'completed','labels','label','',NULL,1699041539.073567,NULL,16,NULL,NULL,1699041539.069438,1699041539.069438,NULL,NULL,16,NULL,NULL,NULL,NULL,0,0,2,1,NULL,NULL,NULL,NULL,NULL,'"stored 6"','{"number":6}');
INSERT INTO "actors_jobs" VALUES(18,1699041539.069438,0,0,0,'dead','labels','label','',NULL,1699041539.073567,NULL,16,NULL,'dead',1699041539.069438,1699041539.069438,NULL,NULL,16,NULL,NULL,NULL,NULL,1,0,2,1,NULL,NULL,NULL,NULL,'["GiveUp","no ink","",1,0,1699041539.074]',NULL,'{"number":-6}');
INSERT INTO "actors_jobs" VALUES(19,1699041539.069438,0,0,0,'completed','labels','label','',NULL,1699041539.073567,NULL,13,NULL,NULL,1699041539.069438,1699041539.069438,NULL,NULL,13,NULL,NULL,NULL,NULL,0,0,2,1,NULL,NULL,NULL,NULL,NULL,'"stored 3"','{"number":3}');
INSERT INTO "actors_jobs" VALUES(20,1699045139.073567,0,0,0,'scheduled','labels','label','',NULL,NULL,NULL,13,NULL,NULL,1699041539.069438,1699041539.069438,NULL,NULL,13,NULL,NULL,NULL,NULL,0,0,2,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":-3}');
INSERT INTO "actors_steps" VALUES(11,0,'["approval"]',1,2,'receive','awaited',1699041539.064635,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_steps" VALUES(11,0,'charge',0,1,'step','done',1699041539.062302,NULL,1699041539.062302,NULL,NULL,NULL,NULL,NULL,'{"number":1,"due":"2026-01-01"}');
INSERT INTO "actors_steps" VALUES(12,0,'["approval"]',1,2,'receive','done',1699041539.064635,NULL,1699041539.064635,'approval',NULL,NULL,NULL,NULL,'"yes"');
INSERT INTO "actors_steps" VALUES(12,0,'charge',0,1,'step','done',1699041539.062302,NULL,1699041539.062302,NULL,NULL,NULL,NULL,NULL,'{"number":2,"due":"2026-01-02"}');
INSERT INTO "actors_steps" VALUES(12,0,'pause',0,3,'sleep','awaited',1699041539.067428,1699045139.067428,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_steps" VALUES(13,0,'["approval"]',1,2,'receive','done',1699041539.064635,NULL,1699041539.064635,'approval',NULL,NULL,NULL,NULL,'"yes"');
INSERT INTO "actors_steps" VALUES(13,0,'charge',0,1,'step','done',1699041539.062302,NULL,1699041539.062302,NULL,NULL,NULL,NULL,NULL,'{"number":3,"due":"2026-01-03"}');
INSERT INTO "actors_steps" VALUES(13,0,'labels',0,4,'call','awaited',1699041539.069438,NULL,NULL,NULL,19,20,1,'[19, 20]',NULL);
INSERT INTO "actors_steps" VALUES(13,0,'pause',0,3,'sleep','done',1699041539.067428,1699041539.067428,1699041539.067428,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_steps" VALUES(14,0,'charge',0,1,'step','done',1699041539.063504,NULL,1699041539.063504,NULL,NULL,NULL,NULL,NULL,'{"number":4,"due":"2026-01-04"}');
INSERT INTO "actors_steps" VALUES(15,0,'["approval"]',1,2,'receive','awaited',1699041539.066492,1699045139.066492,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_steps" VALUES(15,0,'charge',0,1,'step','done',1699041539.063504,NULL,1699041539.063504,NULL,NULL,NULL,NULL,NULL,'{"number":5,"due":"2026-01-05"}');
INSERT INTO "actors_steps" VALUES(16,0,'["approval"]',1,2,'receive','done',1699041539.064635,NULL,1699041539.064635,'approval',NULL,NULL,NULL,NULL,'"yes"');
INSERT INTO "actors_steps" VALUES(16,0,'charge',0,1,'step','done',1699041539.062302,NULL,1699041539.062302,NULL,NULL,NULL,NULL,NULL,'{"number":6,"due":"2026-01-06"}');
INSERT INTO "actors_steps" VALUES(16,0,'labels',0,4,'call','fatal',1699041539.069438,NULL,1699041539.077063,NULL,17,18,0,'[17, 18]','[[18,"dead","label",null,"[\"GiveUp\",\"no ink\",\"Traceback (most recent call last):\\n  File \\\"gen.py\\\", line 12, in label\\n    if number==-6: raise actors.GiveUp(\\\"no ink\\\")\\nGiveUp: no ink\\n\",1,0,1799041539.074]"]]');
INSERT INTO "actors_steps" VALUES(16,0,'pause',0,3,'sleep','done',1699041539.067428,1699041539.067428,1699041539.067428,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_signals" VALUES(1,12,1,1699041539.044986,'approval','taken',NULL);
INSERT INTO "actors_signals" VALUES(2,13,1,1699041539.046054,'approval','taken',NULL);
INSERT INTO "actors_signals" VALUES(3,16,1,1699041539.046586,'approval','taken',NULL);
INSERT INTO "actors_signals" VALUES(4,14,0,1699041539.04705,'approval',NULL,'"unread"');
INSERT INTO "actors_counts" VALUES('flows','flow',0,0,0,0,1,4,0,1,0);
INSERT INTO "actors_counts" VALUES('labels','label',0,1,0,0,0,0,2,1,0);
ALTER TABLE actors_jobs ADD COLUMN costs text;
ALTER TABLE actors_jobs ADD COLUMN charged text;
ALTER TABLE actors_jobs ADD COLUMN ordered smallint;
CREATE INDEX actors_running_costs ON actors_jobs (task)
        WHERE state = 'running' AND (costs IS NOT NULL OR charged IS NOT NULL);
CREATE INDEX actors_ordered ON actors_jobs (task, key, (
            CASE WHEN state = 'dead' THEN 0 WHEN state = 'running' THEN 1
                WHEN started_at IS NOT NULL THEN 2 ELSE 3 END
        ), id) WHERE ordered IS NOT NULL AND state <> 'completed' AND state <> 'cancelled';
CREATE TABLE actors_limit_details (
        key text  NOT NULL,
        task text  NOT NULL,
        queue text  NOT NULL,
        has_key_overrides smallint NOT NULL DEFAULT 0,
        idle_at double precision NOT NULL DEFAULT 0,
        policy text,
        override text,
        usage text,
        PRIMARY KEY (key, task, queue)
    ) WITHOUT ROWID;
CREATE INDEX actors_limit_overrides ON actors_limit_details (queue, task)
        WHERE override IS NOT NULL;
CREATE TABLE actors_key_news (stamp bigint NOT NULL, news text NOT NULL);
CREATE INDEX actors_key_news_by_stamp ON actors_key_news (stamp);
CREATE TABLE actors_preemptions (
        job_id bigint PRIMARY KEY,
        victim_id bigint NOT NULL,
        token bigint NOT NULL,
        due_at double precision NOT NULL
    );
CREATE INDEX actors_by_task ON actors_jobs (task, state, id)
        WHERE (state = 'pending' OR state = 'running') IS FALSE;
CREATE INDEX actors_by_key ON actors_jobs (key, id) WHERE (key = '') IS FALSE;
CREATE TABLE actors_tags (
        job_id bigint NOT NULL,
        tag text  NOT NULL,
        PRIMARY KEY (job_id, tag)
    ) WITHOUT ROWID;
CREATE INDEX actors_by_tag ON actors_tags (tag, (job_id + 0));
CREATE TABLE actors_schedule_details (
        name text  PRIMARY KEY,
        paused smallint NOT NULL DEFAULT 0,
        last_at double precision,
        last_job_id bigint,
        stored text,
        coded text
    );
CREATE INDEX actors_schedules_next ON actors_schedules (next_at);
CREATE TABLE actors_logs (
        job_id bigint NOT NULL,
        line bigint NOT NULL,
        token bigint NOT NULL,
        serial bigint NOT NULL,
        attempt integer NOT NULL,
        logged_at double precision NOT NULL,
        level text NOT NULL,
        message text NOT NULL,
        PRIMARY KEY (job_id, line)
    );
CREATE TABLE actors_copies (
        side text PRIMARY KEY,
        id text NOT NULL,
        other text NOT NULL,
        place text,
        finished smallint NOT NULL DEFAULT 0,
        writing smallint NOT NULL DEFAULT 0
    );
INSERT INTO actors_jobs VALUES (21, 1799055361.0165303, 0, 0, 0, 'dead', 'hooks', 'hook', 'ash', NULL, 1799055361.0653226, NULL, NULL, NULL, 'dead', 1799055361.0165303, 1799055361.0519314, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1, 0, 0, 1, NULL, NULL, NULL, '{"actors-tags": "[\"acme\"]"}', '["GiveUp","refused","Traceback (most recent call last):\n  File \"app.py\", line 7, in hook\n    actors.current_job().logger.info(\"sending %d\",number); raise actors.GiveUp(\"refused\")\nGiveUp: refused\n",1,0,1799055361.065]', NULL, '{"number":1}', '{"tokens": 5}', NULL, 1);
INSERT INTO actors_jobs VALUES (22, 1799055361.0165303, 0, 0, 0, 'pending', 'hooks', 'hook', 'ash', NULL, NULL, NULL, NULL, NULL, NULL, 1799055361.0165303, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, 0, 1, NULL, NULL, NULL, '{"actors-tags": "[\"acme\"]"}', NULL, NULL, '{"number":2}', '{"tokens": 5}', NULL, 1);
INSERT INTO actors_jobs VALUES (23, 1799055361.0165303, 0, 0, 0, 'pending', 'hooks', 'hook', 'oak', NULL, NULL, NULL, NULL, NULL, NULL, 1799055361.0165303, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, 0, 1, NULL, NULL, NULL, '{"actors-tags": "[\"acme\"]"}', NULL, NULL, '{"number":3}', '{"tokens": 80}', NULL, 1);
INSERT INTO actors_counts VALUES ('hooks', 'hook', 0, 0, 0, 2, 0, 0, 0, 1, 0);
INSERT INTO actors_limits VALUES ('', 'tokens', 'limit', 0, 1799055362.0919313, '{"limits": {"rate": {"text": "100000/s", "burst": 0, "count": 100000.0, "period": 1.0}, "cap": 100, "budget": null, "breaker": null}, "per_key": {"rate": null, "cap": 0, "budget": null, "breaker": null}, "lifo": false, "weight": 1}', '[0.0, 1799055361.0519834, 1799055361.0519314, 0.0, [], 0.0, []]');
INSERT INTO actors_limit_details VALUES ('', 'hook', '', 0, 0.0, '{"limits": ["tokens"], "ordered": "strict"}', NULL, NULL);
INSERT INTO actors_limit_details VALUES ('', 'tokens', 'limit', 1, 1799055362.0919313, NULL, '{"rate": null, "cap": 50}', '{"window": [[1799055361.0519314, 5]], "interval": 1.04e-05, "line": []}');
INSERT INTO actors_limit_details VALUES ('ash', 'tokens', 'limit', 0, 0.0, NULL, '{"rate": null, "cap": 9}', NULL);
INSERT INTO actors_key_news VALUES (1, '[["", "", 0]]');
INSERT INTO actors_key_news VALUES (2, '[["", "ash", 0]]');
INSERT INTO actors_key_news VALUES (3, '[["hook", "oak", 0], ["hook", "ash", 0]]');
INSERT INTO actors_key_news VALUES (4, '[["", "", 0]]');
INSERT INTO actors_key_news VALUES (5, '[["", "ash", 0]]');
INSERT INTO actors_tags VALUES (21, 'acme');
INSERT INTO actors_tags VALUES (22, 'acme');
INSERT INTO actors_tags VALUES (23, 'acme');
INSERT INTO actors_schedules VALUES ('hourly', 'every 3600.0 s', 1799058961.028015);
INSERT INTO actors_schedule_details VALUES ('hourly', 1, NULL, NULL, '{"ticks": "every 3600.0 s", "options": {"queue": "hooks", "task": "hook", "key": "elm", "ordered": 1}, "arguments": "{\"number\":4}"}', NULL);
INSERT INTO actors_logs VALUES (21, 1, 68719476737, 1, 1, 1799055361.064027, '"INFO"', '"sending 1"');
COMMIT;
