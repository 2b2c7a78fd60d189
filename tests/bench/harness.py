"""Runs cases in alternating rounds, each time in a new process and on a new database."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console

from actors.load.relay import open_relay
from actors.load.scenario import Network
from tests.bench.redis_server import open_redis
from tests.support.postgres import Cluster

ROOT = Path(__file__).parents[2]
SIZES = ("jobs", "stored")  # the arguments that --quick shrinks
NETWORKS = {"remote": Network(round_trip=0.002), "distant": Network(round_trip=0.02)}


@dataclass(frozen=True)
class Case:
    """One measurement: `probe(url, **arguments)`, on a copy of what `fixture` left, if given."""

    label: str = field(compare=False)
    probe: str
    database: str
    arguments: tuple
    fixture: "Case | None"


def case(label, probe, database="sqlite", fixture=None, **arguments):
    return Case(label, probe, database, tuple(sorted(arguments.items())), fixture)


class ProbeError(Exception):
    pass


def run(cases, rounds, shrink):
    """Each case's samples, and the error of each case that failed."""
    samples, errors = {each: [] for each in cases}, {}
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="actors-bench-")))
        stores = {"sqlite": SqliteFiles(home)}
        databases = {each.database for each in cases}
        if "redis" in databases:
            stores["redis"] = stack.enter_context(open_redis())
        if databases - stores.keys():
            url = stack.enter_context(Cluster()).url
            stores["postgres"] = PostgresDatabases(url, "local")
            for name in NETWORKS.keys() & databases:
                relay = stack.enter_context(open_relay(url, NETWORKS[name]))
                stores[name] = PostgresDatabases(relay.url, name)
        runner = Runner(home, stores, shrink)
        for number in range(1, rounds + 1):
            # Reversed every other round, so that a machine that drifts favours neither side.
            for each in cases if number % 2 else reversed(cases):
                if each in errors:
                    continue
                title = f"[{number}/{rounds}] {each.database} {each.probe} {dict(each.arguments)}"
                try:
                    samples[each].append(runner.measure(each))
                except ProbeError as error:
                    errors[each] = error
                    console.print(f"{title} failed:\n{error}", style="red")
                else:
                    console.print(f"{title} {samples[each][-1]['value']:,.2f}", style="dim")
    return samples, errors


class Runner:
    def __init__(self, home, stores, shrink):
        self.home = home
        self.stores = stores
        self.shrink = shrink
        self.fixtures = {}

    def measure(self, case):
        store = self.stores[case.database]
        url = store.create(self.fixture(case.fixture) if case.fixture else None)
        try:
            return self.call(case, url)
        finally:
            store.drop(url)

    def fixture(self, case):
        if case not in self.fixtures:
            store = self.stores[case.database]
            url = store.create(None)
            self.call(case, url)
            store.settle(url)
            self.fixtures[case] = url
        return self.fixtures[case]

    def call(self, case, url):
        arguments = {
            name: max(1, value // self.shrink) if name in SIZES else value
            for name, value in case.arguments
        }
        patience = 120 + max(arguments.get(name, 0) for name in SIZES) / 2000
        result, log = self.home / "result.json", self.home / "log"
        request = json.dumps([case.probe, url, arguments, str(result)])
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.bench.probe", request],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            status = process.wait(patience)
        except subprocess.TimeoutExpired:
            status = f"no result in {patience:.0f} s"
        finally:
            # The whole group, or a failed probe's helpers would slow every later case.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if status != 0:
            raise ProbeError(f"{log.read_text(errors='replace')[-3000:]}(exit: {status})")
        return json.loads(result.read_text())


class SqliteFiles:
    def __init__(self, home):
        self.home = home

    def create(self, template):
        directory = Path(tempfile.mkdtemp(dir=self.home))
        for source in Path(template).parent.iterdir() if template else ():
            with Path(shutil.copy(source, directory)).open("rb+") as copy:
                os.fsync(copy.fileno())  # or the first timed sync would pay for the copy
        return str(directory / "jobs.db")

    def settle(self, url):
        pass

    def drop(self, url):
        shutil.rmtree(Path(url).parent)


class PostgresDatabases:
    def __init__(self, url, prefix):
        self.url = url
        self.prefix = prefix
        self.created = 0

    def create(self, template):
        self.created += 1
        name = f"{self.prefix}_{self.created}"
        source = _name(template) if template else "template1"
        _execute(self.url, f"CREATE DATABASE {name} TEMPLATE {source}")
        _execute(self.url, "CHECKPOINT")  # or one would fall inside a timed run
        return f"{self.url.rpartition('/')[0]}/{name}"

    def settle(self, url):
        # Autovacuum would soon do this anyway, in the middle of some other case.
        _execute(url, "VACUUM ANALYZE")

    def drop(self, url):
        _execute(self.url, f"DROP DATABASE {_name(url)} WITH (FORCE)")


def _name(url):
    return url.rpartition("/")[2]


def _execute(url, statement):
    import psycopg  # here, so that the SQLite rows run without it

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)
