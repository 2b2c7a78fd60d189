"""The relay that stands for a network, and scenarios that use it.

Times are only bounded from below, which holds however busy the machine is.
"""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, urlsplit

import psutil
import psycopg
import pytest
import trio
from rich.console import Console

import actors
from actors.load import parse_scenario, read_scenario, render_report, run_scenario
from actors.load.relay import open_relay
from actors.load.scenario import Network
from tests.support.postgres import HOST, Cluster

EXAMPLE = Path(__file__).parents[2] / "examples" / "load" / "remote.toml"
SMALL = 'producers = { tasks = "a", count = 20 }\n[tasks.a]\n[network]\n'


@contextmanager
def relayed(network=None):
    """A relay to a listener of ours, and a function that gives both ends of a new connection."""
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((HOST, 0)))
        url = f"postgresql://{HOST}:{listener.getsockname()[1]}/db"
        relay = stack.enter_context(open_relay(url, network))

        def connect():
            client = stack.enter_context(socket.create_connection((HOST, urlsplit(relay.url).port)))
            return client, stack.enter_context(listener.accept()[0])

        yield connect


def send_and_close(sock, data):
    sock.sendall(data)
    sock.shutdown(socket.SHUT_WR)


def read_to_end(sock):
    with sock.makefile("rb") as stream:
        return stream.read()


def test_each_direction_takes_half_of_the_round_trip():
    with relayed(Network(round_trip=0.1)) as connect:
        client, server = connect()
        for source, sink in ((client, server), (server, client)):
            sent = time.monotonic()
            source.sendall(b"x")
            assert sink.recv(1) == b"x"
            assert time.monotonic() - sent >= 0.05


@pytest.mark.parametrize("network", [None, Network(0.002), Network(0.002, 100e6)])
def test_bytes_arrive_whole_and_in_order_before_the_close(network):
    request, reply = os.urandom(12_000_000), os.urandom(12_000_000)  # More than any buffer.
    with relayed(network) as connect, ThreadPoolExecutor() as pool:
        client, server = connect()
        pool.submit(send_and_close, client, request)
        pool.submit(send_and_close, server, reply)
        assert read_to_end(server) == request
        assert read_to_end(client) == reply


@pytest.mark.parametrize("direction", [1, -1], ids=["to the server", "from the server"])
def test_connections_share_the_bandwidth(direction):
    with relayed(Network(bandwidth=1e6)) as connect, ThreadPoolExecutor() as pool:
        sources, sinks = zip(*(connect()[::direction] for _ in range(4)), strict=True)
        began = time.monotonic()
        for source in sources:
            pool.submit(send_and_close, source, bytes(50_000))
        assert [len(read_to_end(sink)) for sink in sinks] == [50_000] * 4
        assert time.monotonic() - began >= 0.2


def test_a_small_message_does_not_wait_for_another_connection_s_large_one():
    with relayed(Network(bandwidth=10_000)) as connect:
        (bulk, bulk_sink), (beat, beat_sink) = connect(), connect()
        bulk.sendall(bytes(60_000))
        first = bulk_sink.recv(60_000)
        beat.sendall(b"x")
        assert beat_sink.recv(1) == b"x"
        assert len(first + bulk_sink.recv(60_000)) < 60_000


def test_the_relay_closes_its_sockets_and_ends_with_its_block():
    others = psutil.Process().children()
    with relayed(Network(0.002)) as connect:
        [process] = set(psutil.Process().children()) - set(others)
        idle = process.num_fds()
        for _ in range(5):
            client, server = connect()
            server.sendall(b"never read")
            client.close()
            server.close()
        while process.num_fds() > idle:
            psutil.wait_procs([process], timeout=0.01)
    assert not process.is_running()


@pytest.mark.parametrize("form", ["postgresql://{}:6000/db", "postgresql:///db?host={}&port=6000"])
def test_the_server_may_be_on_a_unix_socket(form, tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("s"))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{directory}/.s.PGSQL.6000")
        listener.listen()
        with (
            open_relay(form.format(quote(directory, safe=""))) as relay,
            socket.create_connection((HOST, urlsplit(relay.url).port)) as client,
            listener.accept()[0] as server,
        ):
            send_and_close(client, b"hello")
            assert read_to_end(server) == b"hello"
            assert not urlsplit(relay.url).query


def test_a_url_with_several_hosts_is_refused():
    url = f"postgresql://me:secret@{HOST}:1,{HOST}:2/db"
    with pytest.raises(actors.ConfigError, match="exactly one host") as caught, open_relay(url):
        pass
    assert "secret" not in str(caught.value)


def test_the_relay_outlives_a_restart_of_the_server(postgres_installed):
    with Cluster({"fsync": "off"}) as cluster, open_relay(cluster.url, Network(0.002)) as relay:
        with psycopg.connect(relay.url, autocommit=True) as old:
            cluster.stop("immediate")
            with pytest.raises(psycopg.OperationalError):
                old.execute("SELECT 1")
        with pytest.raises(psycopg.OperationalError):
            psycopg.connect(relay.url)
        cluster.start()
        with psycopg.connect(relay.url) as new:
            assert new.execute("SELECT 1").fetchone() == (1,)


async def test_an_outage_drops_connections_and_refuses_new_ones(postgres_url):
    with open_relay(postgres_url) as relay, psycopg.connect(relay.url, autocommit=True) as old:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(relay.outage, 600)
            await trio.lowlevel.wait_readable(old.fileno())
            with pytest.raises(psycopg.OperationalError):
                old.execute("SELECT 1")
            with pytest.raises(psycopg.OperationalError):
                psycopg.connect(relay.url)
            nursery.cancel_scope.cancel()
        with psycopg.connect(relay.url) as new:
            assert new.execute("SELECT 1").fetchone() == (1,)


async def test_jobs_feel_the_round_trip(postgres_url):
    report = await run_scenario(parse_scenario(SMALL + "round_trip = 0.02"), postgres_url)
    assert report.passed
    # Half for the enqueue to reach the server, and half for the claim to come back.
    assert report.total.wait["p50"] >= 0.02


async def test_the_shipped_scenario_reports_its_network(postgres_url):
    scenario = replace(read_scenario(EXAMPLE).scaled(0.05), expect=(), slack=1.0)
    report = await run_scenario(scenario, postgres_url)
    assert report.passed and report.total.completed > 20
    assert report.as_json()["network"] == {"round_trip": 0.002, "bandwidth": 6.25e6}
    console = Console(width=100)
    with console.capture() as capture:
        console.print(render_report(report))
    assert "Network: 2 ms added to each round trip, 50 Mbit/s each way" in capture.get()


@pytest.mark.parametrize("named", [True, False])
async def test_sqlite_has_no_network(named, sqlite_url, tmp_path):
    scenario = parse_scenario(SMALL + "round_trip = 0.002")
    with pytest.raises(actors.ConfigError, match=r"needs PostgreSQL.*--db postgresql://"):
        await run_scenario(scenario, sqlite_url if named else None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "bandwidth"), [("8 kbit/s", 1e3), ("1.5MB/s", 1.5e6), ("1 Gbit/s", 125e6)]
)
def test_bandwidth_is_read_as_bytes_per_second(text, bandwidth):
    assert parse_scenario(f'{SMALL}bandwidth = "{text}"').network.bandwidth == bandwidth


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "network: give a round_trip above 0, a bandwidth, or both"),
        ("latency = 0.002", "unknown key network.latency; use one of round_trip, bandwidth"),
        ("round_trip = 2", "network.round_trip = 2 is not valid: give seconds (0.002 is 2 ms)"),
        ('round_trip = "2ms"', "give seconds (0.002 is 2 ms)"),
        ("round_trip = -0.1", "from 0 to 1"),
        ("bandwidth = 100", 'network.bandwidth = 100 is not valid: write it as "100 Mbit/s"'),
        ('bandwidth = "100 Mb/s"', "in one of kbit/s, Mbit/s, Gbit/s, kB/s, MB/s, GB/s"),
        ('bandwidth = "0 MB/s"', "leave it out for no limit"),
    ],
)
def test_a_bad_setting_shows_the_right_spelling(text, words):
    with pytest.raises(actors.ConfigError) as caught:
        parse_scenario(SMALL + text)
    assert words in str(caught.value)
