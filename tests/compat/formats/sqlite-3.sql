BEGIN TRANSACTION;
CREATE TABLE actors_actions (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        at double precision NOT NULL,
        who text NOT NULL,
        what text NOT NULL,
        outcome text
    );
CREATE TABLE actors_copies (
        side text PRIMARY KEY,
        id text NOT NULL,
        other text NOT NULL,
        place text,
        finished smallint NOT NULL DEFAULT 0,
        writing smallint NOT NULL DEFAULT 0
    );
CREATE TABLE actors_counts (
        queue text  NOT NULL,
        task text  NOT NULL,
        writer bigint NOT NULL,
        scheduled bigint NOT NULL, blocked bigint NOT NULL, pending bigint NOT NULL, running bigint NOT NULL, waiting bigint NOT NULL, completed bigint NOT NULL, dead bigint NOT NULL, cancelled bigint NOT NULL,
        PRIMARY KEY (queue, task, writer)
    ) WITHOUT ROWID;
INSERT INTO "actors_counts" VALUES('default','double',0,1,1,0,1,0,2,1,1);
INSERT INTO "actors_counts" VALUES('default','total',0,0,0,0,0,1,0,0,0);
INSERT INTO "actors_counts" VALUES('flows','flow',0,0,0,0,1,4,0,1,0);
INSERT INTO "actors_counts" VALUES('hooks','hook',0,0,0,2,0,0,0,1,0);
INSERT INTO "actors_counts" VALUES('labels','label',0,1,0,0,0,0,2,1,0);
INSERT INTO "actors_counts" VALUES('paused','double',0,0,0,2,0,0,0,0,0);
INSERT INTO "actors_counts" VALUES('third','echo',0,0,0,0,0,0,1,0,0);
INSERT INTO "actors_counts" VALUES('third','saga',0,0,0,0,0,2,0,0,0);
CREATE TABLE actors_death_counts (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        jobs bigint NOT NULL,
        cause text  NOT NULL,
        queue text  NOT NULL,
        task text  NOT NULL,
        code text NOT NULL
    );
INSERT INTO "actors_death_counts" VALUES(1,1,'618626ee4d8d7f00','default','double','if order.number==2: raise actors.GiveUp("no stock")');
INSERT INTO "actors_death_counts" VALUES(2,1,'ee1d4663f682444c','flows','flow','');
INSERT INTO "actors_death_counts" VALUES(3,1,'5bd2581e3458169f','labels','label','');
INSERT INTO "actors_death_counts" VALUES(4,1,'521162148e0525e1','hooks','hook','actors.current_job().logger.info("sending %d",number); raise actors.GiveUp("refused")');
CREATE TABLE actors_deaths (
        job_id bigint PRIMARY KEY,
        finished_at double precision NOT NULL,
        cause text  NOT NULL,
        queue text  NOT NULL,
        task text  NOT NULL
    ) WITHOUT ROWID;
INSERT INTO "actors_deaths" VALUES(2,1.69894786614643287659e+09,'618626ee4d8d7f00','default','double');
INSERT INTO "actors_deaths" VALUES(16,1.69904153907847905159e+09,'ee1d4663f682444c','flows','flow');
INSERT INTO "actors_deaths" VALUES(18,1.6990415390735669136e+09,'5bd2581e3458169f','labels','label');
INSERT INTO "actors_deaths" VALUES(21,1.79905536106532263756e+09,'521162148e0525e1','hooks','hook');
CREATE TABLE actors_edges (
        job_id bigint NOT NULL,
        needs bigint NOT NULL,
        strict smallint NOT NULL,
        met smallint NOT NULL,
        checked smallint NOT NULL,
        PRIMARY KEY (job_id, needs)
    ) WITHOUT ROWID;
INSERT INTO "actors_edges" VALUES(10,4,1,0,1);
CREATE TABLE actors_followups (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        job_id bigint NOT NULL,
        kind text NOT NULL
    );
CREATE TABLE actors_history (
        span integer NOT NULL,
        task text  NOT NULL,
        start bigint NOT NULL,
        queue text  NOT NULL,
        succeeded bigint NOT NULL,
        failed bigint NOT NULL,
        dead bigint NOT NULL,
        times text NOT NULL,
        PRIMARY KEY (span, task, start, queue)
    ) WITHOUT ROWID;
INSERT INTO "actors_history" VALUES(0,'',0,'',1,0,0,'[[[0,109],[2,1],0.018296480178833008],[[108,118,62],[1,1,1],0.06730340999638429]]');
INSERT INTO "actors_history" VALUES(0,'',0,'third',1,0,0,'[[[0,109],[2,1],0.018296480178833008],[[108,118,62],[1,1,1],0.06730340999638429]]');
INSERT INTO "actors_history" VALUES(0,'echo',0,'third',1,0,0,'[[[109],[1],0.018296480178833008],[[62],[1],0.0002542099973652512]]');
INSERT INTO "actors_history" VALUES(0,'saga',0,'third',0,0,0,'[[[0],[2],0.0],[[108,118],[1,1],0.06704919999901904]]');
INSERT INTO "actors_history" VALUES(60,'',1799124480,'',1,0,0,'[[[0,109],[2,1],0.018296480178833008],[[108,118,62],[1,1,1],0.06730340999638429]]');
INSERT INTO "actors_history" VALUES(60,'',1799124480,'third',1,0,0,'[[[0,109],[2,1],0.018296480178833008],[[108,118,62],[1,1,1],0.06730340999638429]]');
INSERT INTO "actors_history" VALUES(60,'echo',1799124480,'third',1,0,0,'[[[109],[1],0.018296480178833008],[[62],[1],0.0002542099973652512]]');
INSERT INTO "actors_history" VALUES(60,'saga',1799124480,'third',0,0,0,'[[[0],[2],0.0],[[108,118],[1,1],0.06704919999901904]]');
INSERT INTO "actors_history" VALUES(3600,'',1799121600,'',1,0,0,'[[[0,109],[2,1],0.018296480178833008],[[108,118,62],[1,1,1],0.06730340999638429]]');
INSERT INTO "actors_history" VALUES(3600,'',1799121600,'third',1,0,0,'[[[0,109],[2,1],0.018296480178833008],[[108,118,62],[1,1,1],0.06730340999638429]]');
INSERT INTO "actors_history" VALUES(3600,'echo',1799121600,'third',1,0,0,'[[[109],[1],0.018296480178833008],[[62],[1],0.0002542099973652512]]');
INSERT INTO "actors_history" VALUES(3600,'saga',1799121600,'third',0,0,0,'[[[0],[2],0.0],[[108,118],[1,1],0.06704919999901904]]');
CREATE TABLE actors_history_news (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        at double precision NOT NULL,
        news text NOT NULL
    );
CREATE TABLE actors_inbox (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        task text ,
        arguments text,
        key text ,
        unique_key text ,
        queue text ,
        priority bigint,
        run_at text,
        tags text,
        job_id bigint,
        signal text,
        stamp bigint NOT NULL DEFAULT 0
    );
INSERT INTO "actors_inbox" VALUES(1,'echo','{"value": 1}',NULL,'from the inbox',NULL,NULL,NULL,NULL,NULL,NULL,0);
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
        has_abort_function smallint,
        progress text,
        headers text,
        errors text,
        result text,
        arguments text NOT NULL
    , costs text, charged text, ordered smallint, tags text, resets text, start_by double precision, unfit_since double precision, unfit_until double precision, unfit_because text, is_delayed smallint, unique_for double precision, aborts_left integer, company integer, watch double precision);
INSERT INTO "actors_jobs" VALUES(1,1.69894786614057540894e+09,0,0,0,'completed','default','double','acme',NULL,1.69894786614643287659e+09,NULL,NULL,NULL,NULL,1.69894786614057540894e+09,1.69894786614229750633e+09,1.69894786614057540894e+09,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,'2','{"order":{"number":1,"due":"2026-01-01"}}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(2,1.69894786614057540894e+09,0,0,0,'dead','default','double','acme',NULL,1.69894786614643287659e+09,NULL,NULL,NULL,'dead',1.69894786614057540894e+09,1.69894786614229750633e+09,1.69894786614057540894e+09,NULL,NULL,NULL,NULL,NULL,NULL,1,0,0,1,NULL,NULL,NULL,NULL,'["GiveUp","no stock","Traceback (most recent call last):\n  File \"tasks.py\", line 7, in double\n    if order.number==2: raise actors.GiveUp(\"no stock\")\nGiveUp: no stock\n",1,0,1698947866.146]',NULL,'{"order":{"number":2,"due":"2026-01-02"}}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(3,1.69894796614057540894e+09,0,0,0,'cancelled','default','double','acme',NULL,1.69894786614497423172e+09,NULL,NULL,NULL,'cancelled',1.69894786614057540894e+09,NULL,1.69894796614057540894e+09,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,'["Cancelled","it was cancelled on request","",0,0,1698947866.145]',NULL,'{"order":{"number":3,"due":"2026-01-03"}}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(4,1.69894786614057540894e+09,0,0,0,'running','default','double','acme',68719476743,NULL,NULL,NULL,NULL,NULL,1.69894786614057540894e+09,1.69894786614918160439e+09,1.69894786614057540894e+09,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,'[1, 2, "halfway"]',NULL,NULL,NULL,'{"order":{"number":4,"due":"2026-01-04"}}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(5,1.69894786614057540894e+09,0,0,0,'waiting','default','total','',NULL,NULL,NULL,NULL,NULL,NULL,1.69894786614057540894e+09,1.69894786614229750633e+09,1.69894786614057540894e+09,NULL,NULL,6,2,1,0,0,1,0,1,1,0,NULL,NULL,NULL,'100','{}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(6,1.69894786614643287659e+09,0,0,0,'completed','default','double','acme',NULL,1.69894786615062046051e+09,NULL,5,NULL,NULL,1.69894786614643287659e+09,1.69894786614918160439e+09,NULL,NULL,5,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,'18','{"order":{"number":9,"due":"2026-01-09"}}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(7,1.69894786614643287659e+09,0,0,0,'pending','paused','double','acme',NULL,NULL,NULL,5,NULL,NULL,1.69894786614643287659e+09,NULL,NULL,NULL,5,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"order":{"number":10,"due":"2026-01-10"}}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(8,1.69894796714732217789e+09,0,0,0,'scheduled','default','double','acme',NULL,NULL,NULL,NULL,NULL,NULL,1.69894786714732217789e+09,NULL,1.69894796714732217789e+09,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"order":{"number":5,"due":"2026-01-05"}}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(9,1.69894786714732217789e+09,0,0,0,'pending','paused','double','acme',NULL,NULL,NULL,NULL,'six',NULL,1.69894786714732217789e+09,NULL,1.69894786714732217789e+09,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,'{"trace": "1"}',NULL,NULL,'{"order":{"number":6,"due":"2026-01-06"}}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(10,1.69894786714732217789e+09,0,0,0,'blocked','default','double','acme',NULL,NULL,NULL,NULL,NULL,NULL,1.69894786714732217789e+09,NULL,1.69894786714732217789e+09,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"order":{"number":7,"due":"2026-01-07"}}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(11,1.69904153904364204407e+09,0,0,0,'waiting','flows','flow','',NULL,NULL,NULL,NULL,NULL,NULL,1.69904153904364204407e+09,1.69904153904997205734e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":1}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(12,1.69904153904364204407e+09,0,0,0,'waiting','flows','flow','',NULL,NULL,NULL,NULL,NULL,NULL,1.69904153904364204407e+09,1.69904153904997205734e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":2}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(13,1.69904153904364204407e+09,0,0,0,'waiting','flows','flow','',NULL,NULL,NULL,NULL,NULL,NULL,1.69904153904364204407e+09,1.69904153904997205734e+09,NULL,NULL,NULL,NULL,NULL,1,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":3}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(14,1.69904153904364204407e+09,0,0,0,'running','flows','flow','',68719476737,NULL,NULL,NULL,NULL,NULL,1.69904153904364204407e+09,1.69904153904997205734e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":4}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(15,1.69904153904364204407e+09,0,0,0,'waiting','flows','flow','',NULL,NULL,NULL,NULL,NULL,NULL,1.69904153904364204407e+09,1.69904153904997205734e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":5}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(16,1.6990415390735669136e+09,0,0,0,'dead','flows','flow','',NULL,1.69904153907847905159e+09,NULL,NULL,NULL,'dead',1.69904153904364204407e+09,1.6990415390735669136e+09,NULL,NULL,NULL,NULL,NULL,0,NULL,1,0,0,1,NULL,NULL,NULL,NULL,'["JobFailed","job 18 (label) is dead: GiveUp: no ink","",1,0,1699041539.078]',NULL,'{"number":6}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(17,1.69904153906943798065e+09,0,0,0,'completed','labels','label','',NULL,1.6990415390735669136e+09,NULL,16,NULL,NULL,1.69904153906943798065e+09,1.69904153906943798065e+09,NULL,NULL,16,NULL,NULL,NULL,NULL,0,0,2,1,NULL,NULL,NULL,NULL,NULL,'"stored 6"','{"number":6}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(18,1.69904153906943798065e+09,0,0,0,'dead','labels','label','',NULL,1.6990415390735669136e+09,NULL,16,NULL,'dead',1.69904153906943798065e+09,1.69904153906943798065e+09,NULL,NULL,16,NULL,NULL,NULL,NULL,1,0,2,1,NULL,NULL,NULL,NULL,'["GiveUp","no ink","",1,0,1699041539.074]',NULL,'{"number":-6}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(19,1.69904153906943798065e+09,0,0,0,'completed','labels','label','',NULL,1.6990415390735669136e+09,NULL,13,NULL,NULL,1.69904153906943798065e+09,1.69904153906943798065e+09,NULL,NULL,13,NULL,NULL,NULL,NULL,0,0,2,1,NULL,NULL,NULL,NULL,NULL,'"stored 3"','{"number":3}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(20,1.6990451390735669136e+09,0,0,0,'scheduled','labels','label','',NULL,NULL,NULL,13,NULL,NULL,1.69904153906943798065e+09,1.69904153906943798065e+09,NULL,NULL,13,NULL,NULL,NULL,NULL,0,0,2,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":-3}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(21,1.79905536101653027534e+09,0,0,0,'dead','hooks','hook','ash',NULL,1.79905536106532263756e+09,NULL,NULL,NULL,'dead',1.79905536101653027534e+09,1.79905536105193138123e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,1,0,0,1,NULL,NULL,NULL,NULL,'["GiveUp","refused","Traceback (most recent call last):\n  File \"app.py\", line 7, in hook\n    actors.current_job().logger.info(\"sending %d\",number); raise actors.GiveUp(\"refused\")\nGiveUp: refused\n",1,0,1799055361.065]',NULL,'{"number":1}','{"tokens": 5}',NULL,1,'["acme"]',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(22,1.79905536101653027534e+09,0,0,0,'pending','hooks','hook','ash',NULL,NULL,NULL,NULL,NULL,NULL,1.79905536101653027534e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":2}','{"tokens": 5}',NULL,1,'["acme"]',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(23,1.79905536101653027534e+09,0,0,0,'pending','hooks','hook','oak',NULL,NULL,NULL,NULL,NULL,NULL,1.79905536101653027534e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":3}','{"tokens": 80}',NULL,1,'["acme"]',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(24,1.79912448391705441475e+09,0,0,0,'completed','third','echo','',NULL,1.79912448394352698326e+09,NULL,NULL,'once',NULL,1.79912448391705441475e+09,1.79912448393535089493e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,'{"on":{"$actors": "date","value":"2030-01-02"},"ids":{"$actors": "set","value":[1]}}','{"value":{"on":{"$actors": "date","value":"2030-01-02"},"ids":{"$actors": "set","value":[1]}}}',NULL,NULL,NULL,'["third"]',NULL,NULL,NULL,NULL,NULL,NULL,2838240000.0,NULL,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(25,1.79912448394720554352e+09,0,0,0,'waiting','third','saga','',NULL,NULL,NULL,NULL,NULL,NULL,1.79912448394720554352e+09,1.79912448394720554352e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":1}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,1,NULL,NULL);
INSERT INTO "actors_jobs" VALUES(26,1.79912448402018427849e+09,0,0,0,'waiting','third','saga','',NULL,NULL,NULL,NULL,NULL,NULL,1.79912448402018427849e+09,1.79912448402018427849e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,0,1,NULL,NULL,NULL,NULL,NULL,NULL,'{"number":2}',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,1,NULL,NULL);
CREATE TABLE actors_limits (
        key text  NOT NULL,
        task text  NOT NULL,
        queue text  NOT NULL,
        is_paused smallint NOT NULL DEFAULT 0,
        idle_at double precision NOT NULL DEFAULT 0,
        policy text,
        usage text, has_key_overrides smallint NOT NULL DEFAULT 0, override text,
        PRIMARY KEY (key, task, queue)
    ) WITHOUT ROWID;
INSERT INTO "actors_limits" VALUES('','','paused',1,0.0,NULL,NULL,0,NULL);
INSERT INTO "actors_limits" VALUES('','double','',0,1.69894786618549728394e+09,'{"limits": {"rate": {"text": "100/s", "burst": 0, "count": 100.0, "period": 1.0}, "cap": 0, "budget": null, "breaker": null}, "per_key": {"rate": null, "cap": 2, "budget": null, "breaker": null}, "lifo": false, "weight": 1}','[0.0, 1698947866.1854973, 1698947866.1491816, 0.0, [], 0.0, []]',0,NULL);
INSERT INTO "actors_limits" VALUES('','hook','',0,0.0,'{"limits": {"rate": null, "cap": 0, "budget": null, "breaker": null}, "per_key": {"rate": null, "cap": 0, "budget": null, "breaker": null}, "lifo": false, "weight": 1, "named": ["tokens"], "ordered": "strict"}',NULL,0,NULL);
INSERT INTO "actors_limits" VALUES('','tokens','limit',0,1.79905536209193134308e+09,'{"limits": {"rate": {"text": "100000/s", "burst": 0, "count": 100000.0, "period": 1.0}, "cap": 100, "budget": null, "breaker": null}, "per_key": {"rate": null, "cap": 0, "budget": null, "breaker": null}, "lifo": false, "weight": 1}','[0.0, 1799055361.0519834, 1799055361.0519314, 0.0, [], 0.0, [], [[1799055361.0519314, 5]], 1.04e-05, []]',1,'{"rate": null, "cap": 50}');
INSERT INTO "actors_limits" VALUES('ash','tokens','limit',0,0.0,NULL,NULL,0,'{"rate": null, "cap": 9}');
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
INSERT INTO "actors_logs" VALUES(21,1,68719476737,1,1,1.799055361064027071e+09,'"INFO"','"sending 1"');
CREATE TABLE actors_meta (version integer PRIMARY KEY, last_id bigint NOT NULL);
INSERT INTO "actors_meta" VALUES(3,0);
CREATE TABLE actors_news (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        stamp bigint NOT NULL,
        heard_by bigint NOT NULL,
        first_id bigint,
        ready text NOT NULL,
        freed text NOT NULL
    );
CREATE TABLE actors_preemptions (
        job_id bigint PRIMARY KEY,
        victim_id bigint NOT NULL,
        token bigint NOT NULL,
        due_at double precision NOT NULL
    );
CREATE TABLE actors_receipts (
        writer bigint PRIMARY KEY,
        serial bigint NOT NULL,
        at double precision NOT NULL,
        ids text
    );
CREATE TABLE actors_schedules (
        name text  PRIMARY KEY,
        ticks text NOT NULL,
        next_at double precision NOT NULL
    , paused smallint NOT NULL DEFAULT 0, last_at double precision, last_job_id bigint, stored text, coded text, left_code smallint NOT NULL DEFAULT 0) WITHOUT ROWID;
INSERT INTO "actors_schedules" VALUES('hourly','every 3600.0 s',1.7990589610280148983e+09,1,NULL,NULL,'{"ticks": "every 3600.0 s", "options": {"queue": "hooks", "task": "hook", "key": "elm", "ordered": 1}, "arguments": "{\"number\":4}"}',NULL,0);
INSERT INTO "actors_schedules" VALUES('yearly','0 0 1 1 * in UTC',1730297600.0,0,NULL,NULL,NULL,NULL,0);
CREATE TABLE actors_signals (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        job_id bigint NOT NULL,
        taken smallint NOT NULL DEFAULT 0,
        stored_at double precision NOT NULL,
        name text  NOT NULL,
        unique_key text ,
        value text
    );
INSERT INTO "actors_signals" VALUES(1,12,1,1.6990415390449860096e+09,'approval','taken',NULL);
INSERT INTO "actors_signals" VALUES(2,13,1,1.69904153904605388641e+09,'approval','taken',NULL);
INSERT INTO "actors_signals" VALUES(3,16,1,1.69904153904658603668e+09,'approval','taken',NULL);
INSERT INTO "actors_signals" VALUES(4,14,0,1699041539.04705,'approval',NULL,'"unread"');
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
        value text, children_ended_at double precision, error text, failed_tries integer NOT NULL DEFAULT 0, place integer, begun_after integer DEFAULT 0, bystanders text, timeouts text, acted smallint NOT NULL DEFAULT 0, blame smallint NOT NULL DEFAULT 0, holds_up bigint,
        PRIMARY KEY (job_id, phase, name, turn)
    ) WITHOUT ROWID;
INSERT INTO "actors_steps" VALUES(11,0,'["approval"]',1,2,'receive','awaited',1.69904153906463503838e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(11,0,'charge',0,1,'step','done',1.69904153906230211258e+09,NULL,1.69904153906230211258e+09,NULL,NULL,NULL,NULL,NULL,'{"number":1,"due":"2026-01-01"}',NULL,NULL,0,1,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(12,0,'["approval"]',1,2,'receive','done',1.69904153906463503838e+09,NULL,1.69904153906463503838e+09,'approval',NULL,NULL,NULL,NULL,'"yes"',NULL,NULL,0,2,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(12,0,'charge',0,1,'step','done',1.69904153906230211258e+09,NULL,1.69904153906230211258e+09,NULL,NULL,NULL,NULL,NULL,'{"number":2,"due":"2026-01-02"}',NULL,NULL,0,1,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(12,0,'pause',0,3,'sleep','awaited',1.69904153906742811203e+09,1.69904513906742811203e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(13,0,'["approval"]',1,2,'receive','done',1.69904153906463503838e+09,NULL,1.69904153906463503838e+09,'approval',NULL,NULL,NULL,NULL,'"yes"',NULL,NULL,0,2,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(13,0,'charge',0,1,'step','done',1.69904153906230211258e+09,NULL,1.69904153906230211258e+09,NULL,NULL,NULL,NULL,NULL,'{"number":3,"due":"2026-01-03"}',NULL,NULL,0,1,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(13,0,'labels',0,4,'call','awaited',1.69904153906943798065e+09,NULL,NULL,NULL,19,20,1,'[19, 20]',NULL,NULL,NULL,0,NULL,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(13,0,'pause',0,3,'sleep','done',1.69904153906742811203e+09,1.69904153906742811203e+09,1.69904153906742811203e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,3,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(14,0,'charge',0,1,'step','done',1.69904153906350398064e+09,NULL,1.69904153906350398064e+09,NULL,NULL,NULL,NULL,NULL,'{"number":4,"due":"2026-01-04"}',NULL,NULL,0,1,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(15,0,'["approval"]',1,2,'receive','awaited',1.69904153906649208069e+09,1.69904513906649208069e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(15,0,'charge',0,1,'step','done',1.69904153906350398064e+09,NULL,1.69904153906350398064e+09,NULL,NULL,NULL,NULL,NULL,'{"number":5,"due":"2026-01-05"}',NULL,NULL,0,1,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(16,0,'["approval"]',1,2,'receive','done',1.69904153906463503838e+09,NULL,1.69904153906463503838e+09,'approval',NULL,NULL,NULL,NULL,'"yes"',NULL,NULL,0,2,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(16,0,'charge',0,1,'step','done',1.69904153906230211258e+09,NULL,1.69904153906230211258e+09,NULL,NULL,NULL,NULL,NULL,'{"number":6,"due":"2026-01-06"}',NULL,NULL,0,1,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(16,0,'labels',0,4,'call','failed',1.69904153906943798065e+09,NULL,1.69904153907706308365e+09,NULL,17,18,0,'[17, 18]','[[18,"dead","label",null,"[\"GiveUp\",\"no ink\",\"Traceback (most recent call last):\\n  File \\\"gen.py\\\", line 12, in label\\n    if number==-6: raise actors.GiveUp(\\\"no ink\\\")\\nGiveUp: no ink\\n\",1,0,1799041539.074]"]]',NULL,NULL,0,4,0,NULL,NULL,0,1,NULL);
INSERT INTO "actors_steps" VALUES(16,0,'pause',0,3,'sleep','done',1.69904153906742811203e+09,1.69904153906742811203e+09,1.69904153906742811203e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,3,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(25,0,'["go"]',1,4,'receive','awaited',1.79912448399575066566e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,3,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(25,0,'charge',0,2,'step','failed',1.79912448398551082611e+09,NULL,1.79912448398551082611e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"type": "LookupError", "classes": [["builtins", "LookupError"], ["builtins", "Exception"], ["builtins", "BaseException"]], "message": "declined", "attributes": {}, "args": [{"value": "\"declined\""}], "traceback": "Traceback (most recent call last):\n  File \"app.py\", line 12, in charge\n    def charge() -> str: raise LookupError(\"declined\")\nLookupError: declined\n"}',0,2,1,NULL,NULL,2,0,NULL);
INSERT INTO "actors_steps" VALUES(25,0,'invoice',0,3,'step','done',1.79912448399415445328e+09,NULL,1.79912448399415445328e+09,NULL,NULL,NULL,NULL,NULL,'"2030-01-02"',NULL,NULL,0,3,2,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(25,0,'undo',-2,1,'on_abort','done',1.79912448397952151299e+09,NULL,1.79912448397952151299e+09,NULL,NULL,NULL,NULL,NULL,'{"options": {"queue": "third", "task": "echo", "optional": 3}, "arguments": "{\"value\":{\"$actors\": \"tuple\",\"value\":[\"undone\",1]}}"}',NULL,NULL,0,1,0,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(26,0,'["go"]',1,4,'receive','awaited',1.79912448403715968132e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,3,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(26,0,'charge',0,2,'step','failed',1.79912448403024196625e+09,NULL,1.79912448403024196625e+09,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'{"type": "LookupError", "classes": [["builtins", "LookupError"], ["builtins", "Exception"], ["builtins", "BaseException"]], "message": "declined", "attributes": {}, "args": [{"value": "\"declined\""}], "traceback": "Traceback (most recent call last):\n  File \"app.py\", line 12, in charge\n    def charge() -> str: raise LookupError(\"declined\")\nLookupError: declined\n"}',0,2,1,NULL,NULL,2,0,NULL);
INSERT INTO "actors_steps" VALUES(26,0,'invoice',0,3,'step','done',1.7991244840348713398e+09,NULL,1.7991244840348713398e+09,NULL,NULL,NULL,NULL,NULL,'"2030-01-02"',NULL,NULL,0,3,2,NULL,NULL,0,0,NULL);
INSERT INTO "actors_steps" VALUES(26,0,'undo',-2,1,'on_abort','done',1.79912448402773237228e+09,NULL,1.79912448402773237228e+09,NULL,NULL,NULL,NULL,NULL,'{"options": {"queue": "third", "task": "echo", "optional": 3}, "arguments": "{\"value\":{\"$actors\": \"tuple\",\"value\":[\"undone\",2]}}"}',NULL,NULL,0,1,0,NULL,NULL,0,0,NULL);
CREATE TABLE actors_stream_items (
        job_id bigint NOT NULL,
        number bigint NOT NULL,
        step text NOT NULL,
        resets_from bigint,
        turn bigint,
        bytes_so_far bigint NOT NULL,
        value text,
        PRIMARY KEY (job_id, number)
    ) WITHOUT ROWID;
INSERT INTO "actors_stream_items" VALUES(25,1,'invoice',NULL,NULL,140,'{"$actors": "date","value":"2030-01-02"}');
INSERT INTO "actors_stream_items" VALUES(26,1,'invoice',NULL,NULL,140,'{"$actors": "date","value":"2030-01-02"}');
CREATE TABLE actors_streams (job_id bigint PRIMARY KEY, head text NOT NULL);
INSERT INTO "actors_streams" VALUES(25,'{"token":156598790411,"changes":3,"restarts":0,"phase":0,"last":1,"bytes_so_far":140,"open_tries":{},"history_from":1,"turns":0,"settled":0}');
INSERT INTO "actors_streams" VALUES(26,'{"token":156598790420,"changes":3,"restarts":0,"phase":0,"last":1,"bytes_so_far":140,"open_tries":{},"history_from":1,"turns":0,"settled":0}');
CREATE TABLE actors_tags (
        job_id bigint NOT NULL,
        tag text  NOT NULL,
        PRIMARY KEY (job_id, tag)
    ) WITHOUT ROWID;
INSERT INTO "actors_tags" VALUES(21,'acme');
INSERT INTO "actors_tags" VALUES(22,'acme');
INSERT INTO "actors_tags" VALUES(23,'acme');
INSERT INTO "actors_tags" VALUES(24,'third');
CREATE TABLE actors_tasks (
        name text  PRIMARY KEY,
        task text  NOT NULL,
        queue text  NOT NULL,
        retention text
    ) WITHOUT ROWID;
INSERT INTO "actors_tasks" VALUES('echo','echo','third','[7, 86400.0, null]');
INSERT INTO "actors_tasks" VALUES('saga','saga','third',NULL);
CREATE TABLE actors_wakeups (
        stamp bigint NOT NULL, topics text NOT NULL, PRIMARY KEY (stamp, topics));
CREATE TABLE actors_workers (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        joined_at double precision NOT NULL,
        heartbeat_at double precision NOT NULL,
        lease double precision NOT NULL,
        profile text NOT NULL,
        report text
    , instance text NOT NULL DEFAULT '');
INSERT INTO "actors_workers" VALUES(1,1.69894786613605642319e+09,1.69894786735946965218e+09,0.0,'{"name": "host:1", "concurrency": 100, "tasks": ["double", "total"], "queues": null}','{"succeeded": 3, "failed": 1, "wait_times": [0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.001722, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749, 0.002749], "run_times": [3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.4e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 3.5e-05, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.00021, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472, 0.000472], "running": 1, "pressure": {}, "min_priority": null, "actors": {"rate limiter": [0, 1000, 0], "scheduler": [0, 1000, 0], "dispatcher": [0, 1000, 2], "finalizer": [0, 1000, 1]}}','');
CREATE INDEX actors_ready ON actors_jobs (queue, task, rank, key, id) WHERE state = 'pending' AND crashes < 2;
CREATE INDEX actors_suspects ON actors_jobs (queue, task) WHERE state = 'pending' AND crashes >= 2;
CREATE INDEX actors_running ON actors_jobs (token) WHERE state = 'running';
CREATE INDEX actors_stopping ON actors_jobs (verdict) WHERE state = 'running' AND verdict IS NOT NULL;
CREATE INDEX actors_scheduled ON actors_jobs (run_at) WHERE state = 'scheduled';
CREATE INDEX actors_expiring ON actors_jobs (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX actors_parked ON actors_jobs (state, id) WHERE (state = 'dead' OR state = 'cancelled' OR state = 'waiting' OR state = 'blocked');
CREATE INDEX actors_children ON actors_jobs (parent_id, id) WHERE parent_id IS NOT NULL;
CREATE UNIQUE INDEX actors_unique ON actors_jobs (unique_key, task, key) WHERE unique_key IS NOT NULL AND finished_at IS NULL AND superseded = 0;
CREATE INDEX actors_edges_needs ON actors_edges (needs, met);
CREATE INDEX actors_edges_open ON actors_edges (job_id, met) WHERE met = 0;
CREATE INDEX actors_edges_unchecked ON actors_edges (checked) WHERE checked = 0;
CREATE INDEX actors_steps_awaited ON actors_steps (job_id) WHERE state = 'awaited';
CREATE INDEX actors_steps_due ON actors_steps (due_at)
        WHERE state = 'awaited' AND due_at IS NOT NULL;
CREATE INDEX actors_steps_calls ON actors_steps (job_id, last_child)
        WHERE last_child IS NOT NULL;
CREATE INDEX actors_signals_by_name ON actors_signals (job_id, name, taken, id);
CREATE UNIQUE INDEX actors_signals_unique ON actors_signals (job_id, unique_key)
        WHERE unique_key IS NOT NULL;
CREATE INDEX actors_ordered ON actors_jobs (task, key, (
            CASE WHEN state = 'dead' THEN 0 WHEN state = 'running' THEN 1
                WHEN started_at IS NOT NULL THEN 2 ELSE 3 END
        ), id) WHERE ordered IS NOT NULL AND state <> 'completed' AND state <> 'cancelled';
CREATE INDEX actors_by_task ON actors_jobs (task, state, id)
        WHERE (state = 'pending' OR state = 'running') IS FALSE;
CREATE INDEX actors_by_key ON actors_jobs (key, id) WHERE (key = '') IS FALSE;
CREATE INDEX actors_by_tag ON actors_tags (tag, (job_id + 0));
CREATE INDEX actors_limit_overrides ON actors_limits (queue, task) WHERE override IS NOT NULL;
CREATE INDEX actors_schedules_next ON actors_schedules (next_at)
        WHERE stored IS NOT NULL AND paused = 0;
CREATE INDEX actors_unique_for ON actors_jobs (unique_key, task, key, id)
        WHERE unique_for IS NOT NULL;
CREATE INDEX actors_history_by_start ON actors_history (span, start);
CREATE INDEX actors_deaths_by_cause ON actors_deaths (cause, (job_id + 0));
CREATE INDEX actors_deaths_by_time ON actors_deaths (cause, queue, finished_at, job_id);
CREATE INDEX actors_steps_open ON actors_steps (job_id) WHERE state = 'open';
CREATE INDEX actors_inbox_routes ON actors_inbox ((
    CASE WHEN coalesce(signal, '') = '' AND length(task) <= 255 THEN CAST(task AS text) ELSE '' END
), id);
CREATE INDEX actors_news_by_stamp ON actors_news (stamp);
CREATE INDEX actors_running_unusual ON actors_jobs (task, started_at)
        WHERE (state <> 'running') IS FALSE
            AND (key <> '' OR costs IS NOT NULL OR charged IS NOT NULL);
CREATE INDEX actors_by_unique_key ON actors_jobs ((CAST(unique_key || '' AS text)), task)
        WHERE CAST(unique_key || '' AS text) IS NOT NULL;
CREATE VIEW actors_status AS
        SELECT id, task, queue, nullif(key, '') AS key, CAST(unique_key || '' AS text) AS unique_key, state,
            CASE WHEN state = 'completed' THEN result END AS result,
            CASE WHEN state <> 'completed' THEN (
        SELECT json_extract(e.value, '$[0]')
            || coalesce(': ' || nullif(json_extract(e.value, '$[1]'), ''), '')
        FROM json_each('[' || replace(errors, char(10), ',') || ']') AS e
        WHERE json_extract(e.value, '$[4]') <> 2 ORDER BY e.key DESC LIMIT 1) END AS error
        FROM actors_jobs
        UNION ALL
        SELECT CAST(NULL AS bigint), i.task, CAST(coalesce(nullif(i.queue, ''), t.queue) AS text),
            nullif(i.key, ''), i.unique_key, CAST('pending' AS text), NULL, NULL
        FROM actors_inbox i LEFT JOIN actors_tasks t ON t.name = i.task
        WHERE coalesce(i.signal, '') = '';
CREATE VIEW actors_backlog AS
        WITH pauses AS (
            SELECT queue, task, key FROM actors_limits WHERE is_paused = 1
        ), due AS (
            SELECT id FROM actors_jobs WHERE state = 'scheduled' AND run_at <= (julianday('now') - 2440587.5) * 86400
            UNION SELECT id FROM actors_jobs WHERE expires_at IS NOT NULL AND expires_at <= (julianday('now') - 2440587.5) * 86400
            UNION SELECT job_id FROM actors_steps WHERE state = 'awaited' AND due_at <= (julianday('now') - 2440587.5) * 86400
            UNION SELECT job_id FROM actors_followups
            UNION SELECT job_id FROM actors_edges WHERE checked = 0
        ), started AS (
            -- An idle worker on SQLite writes no heartbeat, so a claim counts as one.
            SELECT queue, task, key, CASE WHEN EXISTS (
                SELECT 1 FROM actors_workers w WHERE w.id = j.token >> 36
                    AND (w.heartbeat_at + w.lease > (julianday('now') - 2440587.5) * 86400 OR j.started_at + w.lease > (julianday('now') - 2440587.5) * 86400)
            ) THEN 1 ELSE 0 END AS has_worker
            FROM actors_jobs j WHERE state = 'running'
        ), of_paused_keys AS (
            SELECT queue, task, key FROM actors_jobs
            WHERE key IN (SELECT key FROM pauses) AND (key = '') IS FALSE
                AND state || '' = 'pending'
        ), work(queue, task, key, ready, running) AS (
            SELECT queue, task, '', pending, 0 FROM actors_counts
            -- The counts know no keys, so these jobs are moved from there to their keys.
            UNION ALL SELECT queue, task, '', -1, 0 FROM of_paused_keys
            UNION ALL SELECT queue, task, key, 1, 0 FROM of_paused_keys
            UNION ALL SELECT queue, task, key, 1 - has_worker, has_worker FROM started
            UNION ALL SELECT queue, task, key, 1, 0 FROM actors_jobs
                WHERE id IN (SELECT id FROM due) AND state NOT IN ('pending', 'running')
            UNION ALL SELECT json_extract(coalesce(s.stored, s.coded), '$.options.queue'), json_extract(coalesce(s.stored, s.coded), '$.options.task'), json_extract(coalesce(s.stored, s.coded), '$.options.key'), 1, 0
                FROM actors_schedules s WHERE s.paused = 0 AND s.next_at <= (julianday('now') - 2440587.5) * 86400
                    AND (s.stored IS NOT NULL OR s.coded IS NOT NULL AND s.left_code = 0)
            UNION ALL SELECT coalesce(j.queue, nullif(i.queue, ''), t.queue, 'default'),
                    coalesce(j.task, i.task, ''), coalesce(j.key, i.key), 1, 0
                FROM actors_inbox i LEFT JOIN actors_tasks t ON t.name = i.task
                    LEFT JOIN actors_jobs j ON j.id = i.job_id
        ), unpaused AS (
            SELECT w.queue, w.task, w.running, CASE WHEN EXISTS (
                SELECT 1 FROM pauses p WHERE p.queue IN ('', w.queue) AND p.key IN ('', w.key)
                    AND p.task IN ('', w.task, t.task)
            ) THEN 0 ELSE w.ready END AS ready
            FROM work w LEFT JOIN actors_tasks t ON t.name = w.task
        )
        SELECT queue, task, CAST(sum(ready) AS integer) AS ready,
            CAST(sum(running) AS integer) AS running
        FROM unpaused GROUP BY queue, task HAVING sum(ready + running) > 0;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('actors_workers',2);
INSERT INTO "sqlite_sequence" VALUES('actors_signals',4);
INSERT INTO "sqlite_sequence" VALUES('actors_death_counts',4);
INSERT INTO "sqlite_sequence" VALUES('actors_history_news',1);
INSERT INTO "sqlite_sequence" VALUES('actors_inbox',1);
COMMIT;
