"""Event export, Prometheus, OpenTelemetry and pressure sources."""

import base64
import collections
import http.server
import importlib
import json
import logging
import sys
import threading
import types

import psutil
import pytest
import trio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import actors
from actors import cgroups
from actors.integrations import pressure
from actors.integrations.opentelemetry import trace_headers, trace_middleware
from actors.integrations.prometheus import open_collector
from actors.testing import open_test_client

QUICK = actors.Retry(attempts=3, base=0, retry_after_cap=0.01)


@actors.task(name="double")
async def double(n: int) -> int:
    return 2 * n


@pytest.fixture
async def client(sqlite_url):
    async with actors.open_client(sqlite_url) as opened:
        yield opened


@pytest.fixture
def ingest():
    """A loopback server that gives `answers` in turn, and then 204. It answers once `ready`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.posts.append((self.headers, body))
            server.ready.wait()
            status, headers = server.answers.pop(0) if server.answers else (204, {})
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.answers, server.ready = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/ingest"
        server.ready.set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.ready.set()
        server.shutdown()


def posted(ingest):
    return [event for _, body in ingest.posts for event in body["events"]]


async def test_export_posts_every_event_in_order_by_exit(client, ingest):
    export = actors.export_events(client, ingest.url, headers={"X-Key": "k"}, max_size=2)
    async with export, actors.open_worker(client, [double]):
        job = await client.enqueue(double.bind(1))
        await job.result()
    assert [(x["kind"], x["job_id"], x["task"]) for x in posted(ingest)] == [
        (kind, job.id, "double") for kind in ("enqueued", "started", "completed")
    ]
    assert [(headers["X-Key"], len(body["events"])) for headers, body in ingest.posts] == [
        ("k", 2),
        ("k", 1),
    ]


async def test_export_flushes_the_chosen_kinds_when_cancelled(client, ingest):
    with trio.CancelScope() as scope:
        async with actors.export_events(client, ingest.url, kinds=["enqueued"], max_size=2):
            await client.pause(queue="default")
            await client.enqueue_many(double.bind(n) for n in range(31))
            scope.cancel()
            await trio.lowlevel.checkpoint()
    assert [event["kind"] for event in posted(ingest)] == ["enqueued"] * 31


async def test_export_retries_the_same_batch_after_retry_after(client, ingest, monkeypatch, caplog):
    floors = []
    monkeypatch.setattr(actors.Retry, "delay", lambda self, n, floor: floors.append(floor) or 0)
    date = "Wed, 21 Oct 2015 07:28:00 GMT"
    ingest.answers += [(429, {"Retry-After": "3"}), (503, {"Retry-After": date}), (500, {})]
    async with actors.export_events(client, ingest.url) as batcher:
        await client.enqueue(double.bind(1))
    assert floors == [3, 0, None]
    assert posted(ingest) == posted(ingest)[:1] * 4
    assert (batcher.sent, caplog.records) == (1, [])


@pytest.mark.parametrize(("status", "tries"), [(503, 3), (401, 1), (302, 1)])
async def test_export_logs_a_drop_once_and_no_password(client, ingest, caplog, status, tries):
    caplog.set_level(logging.INFO)
    ingest.answers += [(status, {})] * 3
    url = ingest.url.replace("//", "//me:hunter2@")
    async with actors.export_events(client, url, retry=QUICK):
        await client.enqueue(double.bind(1))
    [message] = [record.message for record in caplog.records if record.name == "actors"]
    assert f"answered {status}" in message
    assert len(ingest.posts) == tries
    assert "hunter2" not in caplog.text
    assert base64.b64decode(ingest.posts[0][0]["Authorization"].split()[1]) == b"me:hunter2"


async def test_export_keeps_its_url_out_of_the_log(client, ingest, caplog):
    caplog.set_level(logging.INFO)
    async with actors.export_events(client, f"{ingest.url}/hunter2?api_key=hunter2"):
        await client.enqueue(double.bind(1))
    assert posted(ingest) and "hunter2" not in caplog.text
    assert not logging.getLogger("httpx").filters


async def test_export_gives_up_on_a_silent_endpoint(client, ingest, caplog):
    ingest.ready.clear()
    async with actors.export_events(client, ingest.url, retry=QUICK, timeout=0.02) as batcher:
        await client.enqueue(double.bind(1))
    assert batcher.dropped == 1
    assert "did not answer within 0.02 s" in caplog.text


async def test_a_stuck_endpoint_stalls_no_worker_and_is_told_what_it_missed(client, ingest):
    ingest.ready.clear()
    export = actors.export_events(client, ingest.url, max_size=2, buffer=5, timeout=120)
    async with export, actors.open_worker(client, [double]):
        await client.enqueue_many(double.bind(n) for n in range(100))
        await client.wait_idle()
        ingest.ready.set()
    missed = ingest.posts[-1][1]["missed"]
    assert missed > 0
    assert len(posted(ingest)) + missed == 300


async def test_export_loses_nothing_of_a_burst_by_default(client, ingest):
    async with actors.export_events(client, ingest.url) as batcher:
        await client.enqueue_many([double.bind(1)] * 12_000)
    assert (len({event["id"] for event in posted(ingest)}), batcher.dropped) == (12_000, 0)


async def test_export_buffers_only_the_chosen_kinds(client, ingest):
    async with actors.export_events(client, ingest.url, kinds=["paused"], buffer=2) as batcher:
        await client.pause(queue="default")
        await client.enqueue_many([double.bind(1)] * 10)
    assert (batcher.sent, batcher.dropped, ingest.posts[-1][1]["missed"]) == (1, 0, 0)


async def test_export_posts_progress_as_an_object(client, ingest):
    @actors.task(name="half")
    async def half() -> None:
        actors.current_job().progress(1, 2)
        await trio.sleep_forever()

    export = actors.export_events(client, ingest.url, kinds=["progress"], max_size=1)
    async with export, actors.open_worker(client, [half], grace=0):
        await client.enqueue(half.bind())
        await until(lambda: ingest.posts)
    assert posted(ingest)[0]["progress"] == {"done": 1, "total": 2, "message": ""}


@pytest.fixture
def stuck_url(monkeypatch):
    """An endpoint that never answers. It has no socket, so it suits virtual time."""
    monkeypatch.setattr("httpx.AsyncClient.post", lambda *_, **__: trio.sleep_forever())
    return "http://127.0.0.1/ingest"


async def test_export_counts_what_it_misses_and_logs_it_seldom(
    autojump_clock, virtual, stuck_url, caplog
):
    with trio.CancelScope() as scope:
        async with actors.export_events(virtual, stuck_url, max_size=1, buffer=5) as batcher:
            for _ in range(15):
                await virtual.enqueue_many([double.bind(1)] * 20)
                await trio.sleep(1)
            scope.cancel()
    missed = [int(text.split()[3]) for text in caplog.messages if "missed" in text]
    assert len(missed) == 3  # At once, after ten seconds, and on exit.
    assert (sum(missed), batcher.dropped) == (300 - 5 - 1, 300)


async def test_a_cancelled_export_takes_one_grace_and_logs_one_drop(
    autojump_clock, virtual, stuck_url, caplog
):
    with trio.move_on_after(1):
        async with actors.export_events(virtual, stuck_url, max_size=2, grace=2):
            await virtual.enqueue_many([double.bind(1)] * 100)
            await trio.sleep_forever()
    assert trio.current_time() == 3
    assert caplog.messages == ["dropped 100 unsent item(s): the batcher's grace ran out"]


@pytest.mark.parametrize(
    ("headers", "named"),
    [
        ({"X-Key": "Bearer hunter2\n"}, "X-Key"),
        ({"X-Key": "hunter2é"}, "X-Key"),
        ({"X-Key": None}, "X-Key"),
        ({"X-Key: hunter2": ""}, "headers"),
        ("X-Key: hunter2", "headers"),
    ],
)
async def test_export_refuses_a_bad_header_without_its_value(client, ingest, headers, named):
    with pytest.raises(actors.ConfigError, match=named) as caught:
        async with actors.export_events(client, ingest.url, headers=headers):
            pass
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("bad", [{"url": "me:hunter2@host"}, {"url": 5}, {"kinds": ["done"]}])
async def test_export_names_a_bad_option(client, ingest, bad):
    with pytest.raises(actors.ConfigError, match=f"^{next(iter(bad))}") as caught:
        async with actors.export_events(client, **{"url": ingest.url} | bad):
            pass
    assert "hunter2" not in str(caught.value)


async def until(condition):
    with trio.fail_after(60):
        while not condition():
            await trio.sleep(0.01)


async def test_prometheus_shows_limits_and_never_a_key(client):
    tokens = actors.Limit("tokens", rate=actors.Rate("9000/m", burst=500), max_concurrent=100)

    @actors.task(name="ask", limits=[tokens], ordered="strict")
    async def ask() -> None:
        await trio.sleep_forever()

    registry = CollectorRegistry()
    value = registry.get_sample_value
    calls = [ask.bind().options(key=f"tenant-{n}", cost={tokens: 60}) for n in (1, 1, 2)]
    await client.enqueue_many(calls)
    async with (
        actors.open_worker(client, [ask], grace=0),
        open_collector(client, registry, interval=0.01),
    ):
        await client.set_limit(limit=tokens, max_concurrent=110)
        await client.set_limit(limit=tokens, key="tenant-3", max_concurrent=1)
        scope = {"limit": "tokens", "queue": "", "task": ""}
        await until(lambda: value("actors_limit_key_overrides", scope) == 1)
        await until(lambda: value("actors_limit_holds", {"limit": "tokens", "reason": "cap"}))
        expected = {"in_use": 60, "max_concurrent": 110, "overridden": 1, "pending": 2}
        expected |= {"rate": 9000, "rate_period_seconds": 60, "rate_used": 60}
        labels = scope | {"per_key": "false"}
        assert {name: value(f"actors_limit_{name}", labels) for name in expected} == expected
        assert value("actors_holds", {"queue": "", "task": "ask", "reason": "order"}) == 1
        assert b"tenant" not in generate_latest(registry)


async def test_prometheus_has_histograms_by_task(autojump_clock):
    @actors.task(name="nap")
    async def nap(seconds: float) -> None:
        await trio.sleep(seconds)

    registry, lane = CollectorRegistry(), {"queue": "default", "task": "nap"}
    async with open_test_client() as client:
        await client.enqueue_many(map(nap.bind, [0.2, 2, 2, 20]))
        async with actors.open_worker(client, [nap]):
            await client.wait_idle()
        await client.purge()
        async with open_collector(client, registry):
            value = registry.get_sample_value
            bounds = "0.1", "0.25", "2.5", "10.0", "+Inf"
            counts = [value("actors_task_run_seconds_bucket", lane | {"le": x}) for x in bounds]
            assert counts == [0, 1, 3, 3, 4]
            assert value("actors_task_run_seconds_sum", lane) == pytest.approx(24.2)
            assert value("actors_task_wait_seconds_count", lane) == 4
            assert value("actors_task_attempts_total", lane | {"outcome": "succeeded"}) == 4


async def test_prometheus_follows_the_store_and_outlives_an_outage(client, monkeypatch):
    registry, queue = CollectorRegistry(), 'a"} 1\nforged{b="'
    value = registry.get_sample_value
    await client.pause(queue=queue)
    await client.enqueue_many([double.bind(1).options(queue=queue), double.bind(2)])
    async with (
        open_collector(client, registry, interval=0.01),
        actors.open_worker(client, [double], concurrency=7, lease=2) as worker,
    ):
        me = {"worker": str(worker.id)}
        await until(lambda: value("actors_attempts_total", me | {"outcome": "succeeded"}) == 1)
        families = text_string_to_metric_families(generate_latest(registry).decode())
        jobs = next(family.samples for family in families if family.name == "actors_jobs")
        assert {(x.labels["queue"], x.labels["state"]) for x in jobs if x.value} == {
            (queue, "pending"),
            ("default", "completed"),
        }
        assert value("actors_holds", {"queue": queue, "task": "", "reason": "pause"}) == 1
        assert (value("actors_up"), value("actors_worker_slots", me)) == (1, 7)

        async def away(self):
            raise actors.StoreError("away")

        with monkeypatch.context() as patch:
            patch.setattr(actors.Client, "snapshot", away)
            await until(lambda: value("actors_up") == 0)
        await until(lambda: value("actors_up") == 1)
    assert value("actors_up") is None


async def test_prometheus_shows_an_outage_while_the_client_retries(autojump_clock, monkeypatch):
    registry, back = CollectorRegistry(), trio.Event()
    snapshot = actors.Client.snapshot

    async def retrying(self):
        await back.wait()
        return await snapshot(self)

    async with open_test_client() as client, open_collector(client, registry, interval=1):
        monkeypatch.setattr(actors.Client, "snapshot", retrying)
        readings = []
        for step in (5, 2):
            await trio.sleep(step)
            readings.append(registry.get_sample_value("actors_up"))
        back.set()
        await trio.sleep(20)
        assert [*readings, registry.get_sample_value("actors_up")] == [1, 0, 1]


async def test_a_trace_runs_from_enqueue_through_attempts_to_children(url):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("test")
    troubles = [ValueError("once"), actors.Snooze(0)]

    @actors.task(name="parent", retry=QUICK)
    def parent() -> None:
        if troubles:
            raise troubles.pop(0)
        actors.current_job().spawn_child(double.bind(1))

    async with actors.open_client(url, headers=trace_headers) as client:
        with tracer.start_as_current_span("request") as request:
            await client.enqueue(parent.bind())
        stranger = await client.enqueue(double.bind(2))
        with tracer.start_as_current_span("start-up"):
            middleware = [trace_middleware(provider)]
            async with actors.open_worker(client, [parent, double], middleware=middleware):
                await client.wait_idle()

    spans = exporter.get_finished_spans()
    failed, snoozed, returned = attempts = [x for x in spans if x.name == "run parent"]
    alone, child = (x for x in spans if x.name == "run double")
    if alone.attributes["messaging.message.id"] != str(stranger.id):
        alone, child = child, alone
    assert {span.parent.span_id for span in attempts} == {request.context.span_id}
    assert [span.status.status_code for span in attempts] == [
        StatusCode.ERROR,
        *[StatusCode.UNSET] * 2,
    ]
    assert failed.events[0].attributes["exception.message"] == "once"
    assert snoozed.attributes["actors.snoozed"]
    assert {span.attributes["messaging.operation.name"] for span in attempts} == {"run"}
    assert child.parent.span_id == returned.context.span_id
    assert child.context.trace_id == request.context.trace_id
    assert alone.parent is None


async def test_a_batch_links_to_its_jobs_and_a_timeout_is_an_error(sqlite_url):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    @actors.batch_task(name="index", size=3, timeout=0.01, retry=actors.Retry(attempts=1))
    async def index(rows: list[int]) -> None:
        await trio.sleep_forever()

    async with actors.open_client(sqlite_url, headers=trace_headers) as client:
        for row in range(3):
            with provider.get_tracer("test").start_as_current_span("request"):
                await client.enqueue(index.bind(row))
        async with actors.open_worker(client, [index], middleware=[trace_middleware(provider)]):
            await client.wait_idle()
    *requests, batch = exporter.get_finished_spans()
    assert [x.context.span_id for x in batch.links] == [x.context.span_id for x in requests]
    assert (batch.parent, batch.attributes["messaging.batch.message_count"]) == (None, 3)
    assert batch.attributes["error.type"] == "TimeoutError"
    assert batch.status.status_code is StatusCode.ERROR


@pytest.mark.parametrize("branches", [0, 2])
async def test_a_workflow_that_waits_is_traced_as_suspended(client, branches):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    @actors.task(name="flow")
    async def flow() -> None:
        job = actors.current_job()
        async with trio.open_nursery() as nursery:
            for n in range(branches):
                nursery.start_soon(job.receive, f"branch-{n}")
        await job.receive("approval")

    await client.enqueue(flow.bind())
    async with actors.open_worker(client, [flow], middleware=[trace_middleware(provider)]):
        with trio.fail_after(60):
            while not (spans := exporter.get_finished_spans()):
                await trio.sleep(0.01)
    assert spans[0].attributes.get("actors.suspended")
    assert "actors.interrupted" not in spans[0].attributes
    assert spans[0].status.status_code is StatusCode.UNSET


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Writes the kernel's files on control groups. Until then there are none, as off Linux."""
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def version_2(cpu_seconds):
    """The limits are the pod's, above the process's own group."""
    return {
        "memberships": "0::/pod/app",
        "pod/app/memory.max": "max",
        "pod/app/cpu.max": "max 100000",
        "pod/memory.max": 1000,
        "pod/memory.current": 950,
        "pod/memory.stat": "anon 800\ninactive_file 150",
        "pod/cpu.max": "50000 100000",
        "pod/cpu.stat": f"usage_usec {cpu_seconds * 10**6}\nnr_periods 7",
    }


def version_1(cpu_seconds):
    """The container sees its own group at the root, and not under the name that it is given."""
    return {
        "memberships": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n0::/",
        "memory/memory.limit_in_bytes": 1000,
        "memory/memory.usage_in_bytes": 950,
        "memory/memory.stat": "inactive_file 0\ntotal_inactive_file 150",
        "cpu/cpu.cfs_quota_us": 50000,
        "cpu/cpu.cfs_period_us": 100000,
        "cpuacct/cpuacct.usage": cpu_seconds * 10**9,
    }


@pytest.mark.parametrize("files", [version_1, version_2])
def test_pressure_follows_a_full_container_on_an_idle_machine(monkeypatch, container, files):
    machine = types.SimpleNamespace(now=0.0, percent=20.0)
    monkeypatch.setattr(pressure, "time", types.SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(pressure, "_cpu_seconds", lambda: (0.0, machine.now))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    container(files(cpu_seconds=7))
    cpu, memory = pressure.cpu_pressure(), pressure.memory_pressure()
    machine.now = 100.0
    container(files(cpu_seconds=7 + 45))
    assert (cpu.value(), memory.value()) == pytest.approx((0.9, 0.8))
    machine.now, machine.percent = 200.0, 99.0
    assert (cpu.value(), memory.value()) == pytest.approx((0, 0.99), abs=1e-6)


def test_pressure_ignores_a_spike_and_follows_a_lasting_load(monkeypatch, container):
    times = collections.namedtuple("times", "user idle guest")
    machine = types.SimpleNamespace(now=0.0, percent=20.0)
    monkeypatch.setattr(pressure, "time", types.SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(psutil, "cpu_times", lambda: times(machine.now, 50.0, machine.now))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    sources = pressure.cpu_pressure(), pressure.memory_pressure()
    assert [source.value() for source in sources] == [0, 0.2]
    machine.now, machine.percent = 0.25, 100.0
    assert all(0 < source.value() < 0.35 for source in sources)
    machine.now = 30.0
    assert all(0.99 < source.value() <= 1 for source in sources)


async def test_a_worker_reports_real_pressure(client):
    sources = [pressure.cpu_pressure(), pressure.memory_pressure()]
    async with actors.open_worker(client, [double], pressure=sources, lease=2):
        with trio.fail_after(60):
            while not any(x.pressure for x in (await client.snapshot()).workers):
                await trio.sleep(0.02)
        [worker] = (await client.snapshot()).workers
    assert 0 <= worker.pressure["cpu"] <= 1 and 0 < worker.pressure["memory"] < 1


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("export", "httpx", "http"),
        ("prometheus", "prometheus_client.core", "prometheus"),
        ("opentelemetry", "opentelemetry", "opentelemetry"),
        ("pressure", "psutil", "pressure"),
    ],
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, module, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"actors.integrations.{module}", raising=False)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
        importlib.import_module(f"actors.integrations.{module}")
