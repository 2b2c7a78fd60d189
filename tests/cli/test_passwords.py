"""Messages and the worker's log hide passwords, and leave other text alone."""

from contextlib import closing
from urllib.parse import quote

import pytest
from click.testing import CliRunner

from actors.cli import main
from actors.cli.exits import safe
from tests.support.command import Shell

AWKWARD = ["80/blue horse", "blue@x/horse", "blue'\" \\horse", "blue\nhorse", "blue&horse%"]


@pytest.mark.parametrize(
    "text",
    [
        "GET http://api:8080/users/ada@example.com",
        "http://[::1]:8080/users/ada@example.com",
        '{"url":"http://api:8080","to":"ada@example.com"}',
        "postgresql://app@db:5432/app, schema jobs",
        "assert password == given",
    ],
)
def test_text_with_no_password_is_kept(text):
    assert safe(text) == text


@pytest.mark.parametrize(
    ("form", "secret"),
    [
        ("host=db password={} user=me", "'correct horse battery'"),
        ("host=db password={} user=me", r"'it\'s mine'"),
        ("host=db password={} user=me", "this&that"),
        ("connect(password={} )", '"correct horse"'),
        ("password = {}", "x"),
        ("PGPASSWORD={} psql", "x"),
        ("postgresql://db/app?password={}&user=me", "x"),
        ("postgresql+psycopg://me:{}@db/app", "80/a@b"),
        ("postgresql://me@tenant:{}@db/app", "x"),
        ("redis://:{}@cache/0", "a/b"),
        ("http://me:{}@api:8080/users/ada@example.com", "1234"),
    ],
)
def test_a_password_is_hidden(form, secret):
    assert safe(form.format(secret)) == form.format("***")


@pytest.mark.parametrize("password", AWKWARD)
def test_a_misplaced_url_is_quoted_without_its_password(password):
    url = f"postgresql://me:{password}@127.0.0.1/app"
    for arguments in (["stats", "--db", "jobs.db", url], ["show", url], [url]):
        done = CliRunner().invoke(main, arguments)
        assert done.exit_code == 2
        assert "blue" not in done.output and "horse" not in done.output


@pytest.mark.parametrize("password", AWKWARD)
def test_our_own_password_is_hidden_however_it_is_written(password):
    password = f"own {password}"
    escaped = password.replace("\\", "\\\\").replace("'", "\\'")
    for db in (f"postgresql://me:{quote(password, safe='')}@db/app", f"password='{escaped}'"):
        CliRunner().invoke(main, ["stats", "--help"], env={"ACTORS_DB": db})
        for text in (db, repr(db), password, repr(password)):
            assert "blue" not in safe(text) and "horse" not in safe(text)


def test_a_password_that_is_a_common_word_garbles_no_message():
    db = "postgresql://postgres:postgres@db/app"
    CliRunner().invoke(main, ["stats", "--help"], env={"ACTORS_DB": db, "PGPASSWORD": "postgres"})
    assert safe(db) == "postgresql://postgres:***@db/app"


def test_the_log_hides_a_password_of_several_lines(tmp_path, sqlite_url, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "blue\nhorse")
    with closing(Shell(tmp_path, sqlite_url)) as shell:
        shell.run("enqueue", "shop:fail", '{"message": "refused blue\\nhorse today"}')
        worker = shell.start("worker", "shop")
        worker.expect("today")
        worker.stop()
    assert "horse" not in worker.log
