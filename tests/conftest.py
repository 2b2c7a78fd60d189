"""Fixtures that run each test on both databases."""

import gc
import os
import signal

import pytest

import actors
from tests.support import postgres

pytest_plugins = ["tests.support.stage"]

# A shell starts a background command with Ctrl-C ignored, and our subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # Each full collection would otherwise walk all the tests and their libraries, and pause
    # the process for longer than some tests' leases.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape lone surrogates in captured output, since xdist ends the whole run at one."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


def missing(what):
    """Skip for want of a program, except under CI, where everything must run."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is not installed")
    pytest.skip(f"{what} is not installed")


@pytest.fixture(scope="session")
def postgres_installed():
    if postgres.find_binaries() is None:
        missing("PostgreSQL")


@pytest.fixture(scope="session")
def cluster(postgres_installed):
    """A server that many tests share. A test that stops one starts its own."""
    # SCRAM is slow by design, and thousands of connections are made. The other servers use it.
    with postgres.Cluster({"fsync": "off"}, authentication="md5") as running:
        yield running


@pytest.fixture(autouse=True)
def prompt_news_of_a_lost_store(monkeypatch):
    monkeypatch.setattr("actors.worker.worker._SECONDS_TO_NOTICE_A_LOSS", 1.0)


@pytest.fixture
def sqlite_url(tmp_path):
    return str(tmp_path / "jobs.db")


@pytest.fixture
def postgres_url(cluster):
    url = cluster.create_database()
    yield url
    # Each takes 8 MB, and autovacuum would keep visiting them all.
    cluster.drop_database(url)


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
async def client(url):
    async with actors.open_client(url) as opened:
        yield opened
