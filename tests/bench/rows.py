"""What is measured, against what, and the ratio that it should reach."""

import sys
from dataclasses import dataclass, replace
from functools import partial

from tests.bench.harness import Case, case

JOBS = 50_000
SLOTS = {"sqlite": 500, "postgres": 1000}


@dataclass(frozen=True)
class Row:
    """`ours` over the best of `against`; for a "sooner" row, the best over ours.

    An `absolute` row is judged on our own figure, and not on that ratio.
    """

    name: str
    ours: Case
    against: list[Case]
    passes: float | None = None
    aim: float | None = None
    unit: str = "/s"
    sense: str = "at least"  # or "sooner", or "at most"
    idle_under: float | None = None  # percent of a core
    context: tuple[Case, ...] = ()  # shown, but not judged against
    absolute: bool = False

    @property
    def cases(self):
        return [self.ours, *self.against, *self.context]

    @property
    def group(self):
        """The slow groups run only when they are asked for."""
        first = self.name.split()[0]
        return first if first in ("long", "wide") else ""

    def chosen_by(self, substrings):
        return any(text in self.name and self.group in text for text in substrings)


def plain(database):
    return case("plain drain", "ours.drain", database, jobs=JOBS, slots=SLOTS[database])


def bulk(database, **arguments):
    return case("plain enqueue_many", "ours.enqueue_many", database, jobs=2 * JOBS, **arguments)


def memory(database, stored, jobs=10_000, **arguments):
    backlog = case("", "ours.backlog", database, stored=stored)
    label, slots = f"backlog of {stored:,}", SLOTS[database]
    return case(label, "ours.memory", database, backlog, jobs=jobs, slots=slots, **arguments)


def sqlite_against_peers():
    drains = [
        case("huey", "peers.huey.drain", jobs=15_000),
        case("flexiq", "peers.flexiq.drain", jobs=4000),
    ]
    flexiq = case("flexiq", "peers.flexiq.enqueue_many", jobs=JOBS)
    huey = case("huey", "peers.huey.enqueue", jobs=20_000, fsync=False)
    huey_synced = case("huey with fsync", "peers.huey.enqueue", jobs=5000, fsync=True)
    bare = case("bare aiosqlite", "peers.aiosqlite.enqueue", jobs=3000)
    ours = partial(case, "")
    return [
        Row("sqlite drain, 500 slots", plain("sqlite"), drains, 2, 3.3),
        Row("sqlite drain, defaults", ours("ours.drain", jobs=JOBS), drains, 2, 2.7),
        Row("sqlite enqueue_many", bulk("sqlite"), [flexiq], 2, 4),
        Row("sqlite enqueue, 100 at once", ours("ours.enqueue", jobs=JOBS), [huey], 1.5, 2.5),
        Row(
            "sqlite enqueue, serial", ours("ours.enqueue", jobs=3000, producers=1), [bare], 0.6, 0.9
        ),
        Row("sqlite enqueue_on", ours("ours.enqueue_on", jobs=5000), [huey_synced], 0.8, 1.2),
        latency("same process", 10, 30, remote=False),
        latency("other process", 3, 8, remote=True, idle_under=2),
    ]


def latency(name, passes, aim, remote, idle_under=None):
    timed = partial(case, samples=15, remote=remote)
    # The targets were not set against these two settings, which start a job much sooner.
    busy = timed("huey polling every 1 ms", "peers.huey.latency", poll=0.001)
    push = timed("flexiq with push_dispatch", "peers.flexiq.latency", push_dispatch=True)
    return Row(
        f"sqlite latency, {name}",
        timed("", "ours.latency"),
        [timed("flexiq", "peers.flexiq.latency"), timed("huey", "peers.huey.latency")],
        passes,
        aim,
        unit=" ms",
        sense="sooner",
        idle_under=idle_under,
        context=(busy,) if remote else (busy, push),  # a push stays within its process
    )


def postgres_against_peers():
    on = partial(case, database="postgres")
    drains = [
        on("pgqueuer", "peers.pgqueuer.drain", jobs=30_000),
        on("procrastinate", "peers.procrastinate.drain", jobs=600),
    ]
    if sys.version_info >= (3, 12):  # oban needs it.
        drains.append(on("oban", "peers.oban.drain", jobs=5000))
    many = on("pgqueuer", "peers.pgqueuer.enqueue_many", jobs=JOBS)
    singly = on("pgqueuer", "peers.pgqueuer.enqueue", jobs=3000)
    return [
        Row("postgres drain, 1,000 slots", plain("postgres"), drains, 2, 2.5),
        Row("postgres enqueue_many", bulk("postgres"), [many], 2, 3),
        Row("postgres enqueue, 100 at once", on("", "ours.enqueue", jobs=30_000), [singly], 4, 8),
    ]


def other_peers():
    """Each at the number of slots, from 1 to 4,000, that it drained fastest with."""
    on_redis = [
        case(name, f"peers.on_redis.{name.lower()}", "redis", jobs=jobs, slots=slots)
        for name, jobs, slots in [
            ("dramatiq", 6000, 1),
            ("taskiq", 6000, 1000),
            ("BullMQ", 3000, 10),
            ("Celery", 2500, 1),
            ("saq", 2500, 10),
            ("streaq", 1500, 10),
        ]
    ]
    awa = case("awa", "peers.awa.drain", "postgres", jobs=10_000, slots=1000)
    ours = case("", "ours.drain", "postgres", jobs=30_000, slots=100)
    return [
        Row("postgres drain, against peers on Redis", ours, on_redis, 2),
        Row("postgres drain, against awa", ours, [awa], 2),
    ]


def everyday():
    """Work as people have it: plain functions, few slots, jobs that wait, a distant database.

    At the aim, each case runs for a little over a second.
    """

    def rate(name, database, jobs, peer, passes, aim, slots=100, shape="work"):
        ours = case("", "ours.drain", database, jobs=jobs, slots=slots, shape=shape)
        return Row(f"everyday {database}, {name}", ours, [peer], passes, aim)

    def busy(name, database, jobs, peer, passes, aim, shape="sleepy"):
        ours = case("", "ours.busy", database, jobs=jobs, slots=100, shape=shape)
        name = f"everyday {database}, {name}"
        return Row(name, ours, [peer], passes, aim, unit=" busy", absolute=True)

    def pgqueuer(database, jobs, slots=100, probe="drain", **arguments):
        return case(
            "pgqueuer", f"peers.pgqueuer.{probe}", database, jobs=jobs, slots=slots, **arguments
        )

    huey = case("huey", "peers.huey.drain", jobs=15_000)
    huey_waiting = case("huey", "peers.huey.busy", jobs=8000, slots=100)
    in_threads = pgqueuer("postgres", 9000, threaded=True)
    waiting = partial(pgqueuer, probe="busy")
    return [
        rate("def handlers", "sqlite", 50_000, huey, 2, 2.5, shape="threaded"),
        busy("def sleeps 10 ms", "sqlite", 11_000, huey_waiting, 0.8, 0.9, "sleepy_threaded"),
        busy("async sleeps 10 ms", "sqlite", 11_000, huey_waiting, 0.8, 0.9),
        rate("10 slots", "sqlite", 30_000, huey, 1.1, 1.5, slots=10),
        rate("def handlers", "postgres", 36_000, in_threads, 3, 5, shape="threaded"),
        busy("sleeps 10 ms", "postgres", 11_000, waiting("postgres", 7000), 0.8, 0.9),
        rate("10 slots", "postgres", 24_000, pgqueuer("postgres", 4000, 10), 3, 6, slots=10),
        rate("100 slots", "remote", 24_000, pgqueuer("remote", 6500), 2, 3.5),
        rate("10 slots", "remote", 4000, pgqueuer("remote", 900, 10), 2, 4.5, slots=10),
        busy("sleeps 10 ms", "remote", 8500, waiting("remote", 4000), 0.55, 0.7),
    ]


def mix():
    """An application's mix, with 100 slots: see mix.py."""

    def ours(database, label="the mix", jobs=20_000, **arguments):
        return case(label, "mix.drain", database, jobs=jobs, **arguments)

    def plain(database):
        return case("plain drain", "ours.drain", database, jobs=30_000, slots=100)

    def pgqueuer(database):
        return case("pgqueuer", "peers.pgqueuer.drain", database, jobs=8000, slots=100, kinds=50)

    def fleet(workers, slots):
        arguments = {"jobs": 20_000, "workers": workers, "slots": slots}
        return case("1 worker of 100", "mix.drain_by_fleet", "remote", **arguments)

    def later(snapshot):
        arguments = {"jobs": 20_000, "stored": 100_000, "snapshot": snapshot}
        return case("with no snapshot", "mix.drain_later", "postgres", **arguments)

    def lone(stored):
        return case("at first", "mix.lone_job", "postgres", stored=stored)

    tasks_alone = ours("remote", keys=0, limits=False)
    keys_alone = ours("remote", kinds=1, limits=False)
    yield Row("mix sqlite", ours("sqlite"), [plain("sqlite")], 0.33, 0.5)
    yield Row("mix postgres", ours("postgres"), [pgqueuer("postgres")], 1, 1.5)
    yield Row("mix remote", ours("remote"), [pgqueuer("remote")], 1, 1.7)
    yield Row("mix, 50 tasks alone, remote", tasks_alone, [pgqueuer("remote")], 2, 3)
    yield Row("mix, 1,000 keys alone, remote", keys_alone, [plain("remote")], 0.5, 0.8)
    yield Row("mix, 4 workers of 25, remote", fleet(4, 25), [fleet(1, 100)], 0.6, 1)
    yield Row("mix, 4 workers of 100, remote", fleet(4, 100), [fleet(1, 100)], 1, 1.5)
    for database in SLOTS:
        arriving = case("", "mix.arrivals", database, jobs=20_000)
        yield Row(f"mix, arriving, {database}", arriving, [ours(database)], 0.5, 0.8)
        large = ours(database, kinds=500, keys=100_000)
        yield Row(f"mix, 500 tasks and 100,000 keys, {database}", large, [ours(database)], 0.5, 0.8)
    yield Row("mix, under a held snapshot", later(True), [later(False)], 0.5, 0.9)
    name = "mix, a lone job under a held snapshot"
    yield Row(name, lone(100_000), [lone(0)], 3, 1.5, unit=" buffers", sense="at most")
    limited = case("", "mix.rate", "distant", seconds=3)
    yield Row("mix, a rate of 100/s, 20 ms away", limited, [], 90, absolute=True)


def round_trips():
    def trips(name, path, passes, aim, **options):
        ours = case("", "trips.count", "postgres", path=path, **options)
        name = f"everyday round trips, {name}"
        return Row(name, ours, [], passes, aim, unit="", sense="at most", absolute=True)

    return [
        trips("enqueue", "enqueue", 1, 1),
        trips("job to job", "job_to_job", 2, 1),
        trips("with a rate and a cap", "job_to_job", 3, 2, limited=True),
        trips("enqueue to result", "enqueue_to_result", 5, 3),
    ]


def against_ourselves(database):
    def drain(name, passes, fixture=None, jobs=JOBS, **arguments):
        slots = SLOTS[database]
        ours = case("", "ours.drain", database, fixture, jobs=jobs, slots=slots, **arguments)
        return Row(f"{database} {name}", ours, [plain(database)], passes)

    def at_most(name, large, small, passes, unit):
        return Row(f"{database} {name}", large, [small], passes, unit=unit, sense="at most")

    def snapshot(stored):
        return case(f"{stored:,} jobs", "ours.snapshot", database, crowd(stored))

    def crowd(stored):
        return case("", "ours.crowd", database, stored=stored)

    million, few = 1_000_000, 10_000
    return [
        drain("limits, not binding", 0.8, shape="limited"),
        drain("10,000 keys, capped", 0.5, shape="keyed"),
        drain("two named limits with costs", 0.6, shape="weighted"),
        drain("ageing on", 0.8, shape="ageing"),
        drain("ageing on, 3 priorities", None, shape="ageing_mixed"),
        drain("1,000 ordered keys", 0.4, shape="ordered"),
        drain("100 tasks, 10 queues", 0.7, shape="many"),
        drain("every job fails once", 0.6, shape="flaky", jobs=JOBS // 2),
        replace(drain("batch tasks of 500", 1, shape="batched"), aim=1.5),
        drain("timeout", 0.7, shape="timed"),
        drain("unique key, draining", 0.7, shape="unique"),
        Row(
            f"{database} unique key, storing", bulk(database, shape="unique"), [bulk(database)], 0.7
        ),
        drain("tree, 1 x 100,000", 0.6, shape="tree", jobs=100_001, family=None),
        drain("tree, 10,000 x 10", 0.5, shape="tree", jobs=110_000, family=11),
        drain("crowd of 1,000,000", 0.8, crowd(million), shape="crowded"),
        drain("dashboard open", 0.9, dashboard=True),
        at_most("snapshot, 1,000,000", snapshot(million), snapshot(few), 3, " ms"),
        at_most("memory, 1,000,000", memory(database, million), memory(database, few), 1.2, " MB"),
    ]


def calling_styles(database):
    def row(name, probe, jobs, against, passes):
        ours = case("", f"styles.{probe}", database, jobs=jobs)
        return Row(f"styles {database} {name}", ours, [against], passes, 1)

    on_connection = case("enqueue_on", "styles.enqueue_on", database, jobs=5000)
    in_trio = case("trio", "ours.enqueue", database, jobs=30_000)
    return [
        row("blocking enqueue, serial", "blocking_enqueue", 5000, on_connection, 0.7),
        row("asyncio enqueue, 100 at once", "aio_enqueue", 30_000, in_trio, 0.6),
        row("blocking enqueue_many", "blocking_enqueue_many", 2 * JOBS, bulk(database), 0.9),
        row("asyncio enqueue_many", "aio_enqueue_many", 2 * JOBS, bulk(database), 0.9),
    ]


def finding(database):
    def among(stored, by):
        haystack = case("", "finding.haystack", database, stored=stored)
        return case(f"{stored:,} jobs", "finding.find", database, haystack, by=by)

    for by in ("key", "tag", "task"):
        large, small = among(1_000_000, by), among(10_000, by)
        yield Row(
            f"{database} find by {by}, 1,000,000", large, [small], 3, unit=" ms", sense="at most"
        )


def web(database):
    def watched(name, of, **arguments):
        drain = partial(case, probe="web.drain", database=database, of=of, **arguments)
        bare = drain("no history, no pages", is_watched=False)
        name = f"{database} {name}, with history and 5 pages"
        return Row(name, drain("", is_watched=True), [bare], 0.9, 0.98)

    yield watched("drain", "ours.drain", jobs=3 * JOBS, slots=SLOTS[database])
    yield watched("mix", "mix.drain", jobs=JOBS)
    stored = case("", "web.many_jobs", database, stored=5_000_000)
    worst = partial(case, "", "web.worst_read", database, stored)
    ratio = {"unit": "x", "sense": "at most", "absolute": True}
    yield Row(f"long {database} slowest page, 5,000,000", worst(), [], 3, 1.2, **ratio)
    yield Row(f"long {database} count of a key, 5,000,000", worst(counts=True), [], 3, **ratio)


def fleets():
    def fleet(workers):
        return case("1 process", "fleet.drain", "postgres", jobs=JOBS, workers=workers, slots=1000)

    return [Row(f"postgres processes: {n}", fleet(n), [fleet(1)]) for n in (1, 2, 4, 8)]


def long_run(database):
    ours = memory(database, 5_000_000, jobs=5_000_000, tenths=True)
    name = f"long {database}, 5,000,000 jobs"
    return Row(name, ours, [memory(database, 10_000)], 1.2, unit=" MB", sense="at most")


# Name, probe, N and the probe's other arguments.
WIDE = [
    ("1 slot", "ours.drain", 500, {"slots": 1}),
    ("10 slots", "ours.drain", 2000, {"slots": 10}),
    ("thread handlers", "ours.drain", 2000, {"shape": "threaded"}),
    ("jobs that sleep 10 ms", "ours.drain", 2000, {"shape": "sleepy"}),
    ("nested arguments, draining", "ours.drain", 3000, {"shape": "nested"}),
    ("nested arguments, storing", "ours.enqueue_many", 3000, {"shape": "nested"}),
    ("100 KB payloads, draining", "ours.drain", 200, {"shape": "large"}),
    ("100 KB payloads, storing", "ours.enqueue_many", 200, {"shape": "large"}),
    ("awaiting results", "wide.results", 1000, {}),
    ("enqueue while draining", "wide.enqueue_while_draining", 10_000, {}),
    ("4 worker processes", "fleet.drain", 10_000, {"workers": 4, "slots": 100}),
    ("middleware and subscriber", "wide.observed", 5000, {}),
    ("one deep tree", "ours.drain", 100, {"shape": "chain", "family": None}),
    ("trees 10 deep", "ours.drain", 2000, {"shape": "chain", "family": 10}),
    ("cancel_all", "wide.cancel_all", 10_000, {}),
    ("replay_all", "wide.replay_all", 10_000, {}),
    ("purge", "wide.purge", 10_000, {}),
    ("pruning", "wide.prune", 10_000, {}),
    ("find, every page", "wide.find_pages", 10_000, {}),
    ("find, no match", "wide.find_nothing", 10_000, {}),
    ("start-up", "wide.start_up", 10_000, {}),
    ("actors stats", "wide.command_stats", 10_000, {}),
    ("actors worker", "wide.command_worker", 10_000, {}),
]


def handlers(database):
    on = partial(case, database=database)
    two = partial(on, probe="handlers.drain_two_at_a_time")
    ours = on("", "handlers.drain_on_asyncio", jobs=20_000)
    against = on("trio handlers", "ours.drain", jobs=20_000)
    yield Row(f"{database} handlers on asyncio", ours, [against], 0.5, 0.8)
    ours = two("", jobs=2000, name="in_process")
    against = two("def handlers at two slots", jobs=2000, name="in_thread")
    yield Row(f"{database} handlers in processes, idle", ours, [against], 0.5, 0.8)
    ours = two("", jobs=60, name="computing")
    against = case("ProcessPoolExecutor", "handlers.bare_pool", jobs=60)
    yield Row(f"{database} handlers in processes, computing", ours, [against], 0.9, 0.97)


# Name, probe, and the setting in which it runs workflows fastest.
PEERS = {
    "sqlite": [
        ("flexiq", "flexiq.workflows", {"jobs": 700, "slots": 64, "threaded": False}),
        ("DBOS", "dbos.workflows", {"jobs": 120, "slots": 64}),
    ],
    "postgres": [
        # Either may be the faster, from one run to the next.
        ("Absurd, 2 clients", "absurd.workflows", {"jobs": 400, "clients": 2, "batch": 50}),
        ("Absurd, 8 clients", "absurd.workflows", {"jobs": 400, "clients": 8, "batch": 50}),
        ("flexiq", "flexiq.workflows", {"jobs": 300, "slots": 4, "threaded": True}),
        ("DBOS", "dbos.workflows", {"jobs": 120, "slots": 64}),
    ],
}


def workflows(database):
    on, slots = partial(case, database=database), SLOTS[database]

    def at_most(name, ours, other, passes):
        name = f"workflows {database}, {name}"
        return Row(name, ours, [other], passes, unit=" ms", sense="at most")

    ours = on("", "workflows.drain", jobs=6000, slots=slots)
    in_threads = on("", "workflows.drain", jobs=2000, slots=100, threaded=True)
    peers = [on(name, f"peers.{probe}", **settings) for name, probe, settings in PEERS[database]]
    yield Row(f"workflows {database}, five steps", ours, peers, 5, 10)
    yield Row(f"workflows {database}, five steps in a def", in_threads, peers, 3, 5)

    crowd = on("", "workflows.listeners", stored=1_000_000)
    ours = on("", "workflows.drain_beside_listeners", fixture=crowd, jobs=JOBS, slots=slots)
    yield Row(f"workflows {database}, 1,000,000 waiting", ours, [plain(database)], 0.9)

    timed = partial(on, probe="workflows.latency", samples=25)
    start = timed("enqueue to start", signal=False)
    yield at_most("signal to resume", timed("", signal=True), start, 2)

    long = partial(on, probe="workflows.one_long")
    yield at_most("5,000 steps", long("", steps=5000), long("500 steps", steps=500), 12)

    for loop in ("trio", "asyncio"):
        limited = partial(on, probe="workflows.limited_calls", loop=loop)
        many, few = limited("", calls=5000), limited("500 calls", calls=500)
        yield at_most(f"5,000 calls under a semaphore, {loop}", many, few, 15)

    turns = partial(on, probe="workflows.conversation")
    yield at_most("turn 500 with Restart", turns("", turn=500), turns("turn 50", turn=50), 1.5)


def agents(database):
    on, name = partial(case, database=database), f"agents {database}"
    ours = on("", "agents.latency", samples=15)
    start = on("enqueue to start", "ours.latency", samples=15, remote=True)
    yield Row(f"{name}, emit to reader", ours, [start], 3, 1, unit=" ms", sense="at most")
    ours = on("", "agents.streams", streams=200, jobs=40_000)
    dbos = on("DBOS", "peers.dbos.streams", streams=200, jobs=4000)
    yield Row(f"{name}, 200 streams", ours, [dbos], 5, 20)
    ours = on("", "agents.drain_on_callers_loop", jobs=20_000)
    against = on("on our loop", "handlers.drain_on_asyncio", jobs=20_000)
    yield Row(f"{name}, handlers on the caller's loop", ours, [against], 0.5, 0.8)


def inbox(database):
    ours = case("", "inbox.drain", database, jobs=JOBS, slots=SLOTS[database])
    return Row(f"{database} inbox rows", ours, [plain(database)], 0.4, 0.7)


def wide():
    """The rate at 10N over the rate at N: 1 is linear, and 0.1 is quadratic."""
    for database in SLOTS:
        for name, probe, size, arguments in WIDE:
            small = case(f"N = {size:,}", probe, database, jobs=size, **arguments)
            large = case("", probe, database, jobs=10 * size, **arguments)
            yield Row(f"wide {database} {name}", large, [small])
    for database in (*SLOTS, "remote"):
        for shape in ("weighted", "ordered", "ageing_mixed", "batched"):
            small = case("N = 1,000", "ours.drain", database, jobs=1000, shape=shape)
            large = case("", "ours.drain", database, jobs=10_000, shape=shape)
            yield Row(f"wide {database} {shape} jobs", large, [small])
        small, large = (
            case("N = 1,000", "operating.calls", database, jobs=n) for n in (1000, 50_000)
        )
        yield Row(f"wide {database} operator's calls", large, [small], unit=" ms", sense="at most")
    ours, trio = (case(name, "wide.import_time", module=name) for name in ("actors", "trio"))
    yield Row("wide import time", ours, [trio], unit=" ms", sense="at most")


ROWS = [
    *sqlite_against_peers(),
    *against_ourselves("sqlite"),
    *postgres_against_peers(),
    *against_ourselves("postgres"),
    *other_peers(),
    *everyday(),
    *mix(),
    *handlers("sqlite"),
    *handlers("postgres"),
    *round_trips(),
    *calling_styles("sqlite"),
    *calling_styles("postgres"),
    *workflows("sqlite"),
    *workflows("postgres"),
    *agents("sqlite"),
    *agents("postgres"),
    *finding("sqlite"),
    *finding("postgres"),
    *map(inbox, SLOTS),
    *web("sqlite"),
    *web("postgres"),
    *fleets(),
    *map(long_run, SLOTS),
    *wide(),
]
