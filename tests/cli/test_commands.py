"""Every command but `worker`. Most run in this process, for speed."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import closing, redirect_stdout

import pytest
import trio
from click.testing import CliRunner

import actors
from actors.cli import main
from tests.support.command import MODULE, Shell, until


@pytest.fixture
def run(tmp_path, sqlite_url, monkeypatch):
    (tmp_path / "shop.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("ACTORS_DB", sqlite_url)
    monkeypatch.delenv("ACTORS_SCHEMA", raising=False)

    def invoke(*arguments, code=0, stdin=None):
        done = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
        assert done.exit_code == code, done.output
        return done

    yield invoke
    sys.modules.pop("shop", None)


@pytest.fixture
def filled(run, url, monkeypatch):
    """Job 1 is completed, 2 is dead, and 3 and 4 are pending."""
    monkeypatch.setenv("ACTORS_DB", url)
    run("enqueue", "shop:add", '{"a": 41}')
    run("enqueue", "shop:fail", json.dumps({"message": "[/x] \x1b[2J"}))

    async def drain():
        tasks = [sys.modules["shop"].add, sys.modules["shop"].fail]
        async with actors.open_client(url) as client, actors.open_worker(client, tasks):
            await client.wait_idle()

    trio.run(drain)
    run("enqueue", "shop:add", "--file", "-", "--queue", "slow", stdin='{"a": 1}\n{"a": 2}')


def listed(run, *filters):
    return json.loads(run("jobs", "--json", *filters).stdout)


def states(run):
    return {job["id"]: job["state"] for job in listed(run)}


def test_looking(run, filled):
    counts = json.loads(run("stats", "--json").stdout)["counts"]
    assert (counts["completed"], counts["dead"], counts["pending"]) == (1, 1, 2)
    assert "slow shop.add 0 0 2 0 0 0 0 0" in " ".join(run("stats").stdout.split())
    assert [job["id"] for job in listed(run, "--task", "shop.add", "--before", 4)] == [3, 1]
    assert "--before 4" in run("jobs", "--limit", 1).stderr
    assert "did you mean 'shop.add'" in run("jobs", "--task", "add").stderr
    assert json.loads(run("show", 1, "--json").stdout)["result"] == 42
    for text in (run("show", 2).stdout, run("jobs", "--state", "DEAD").stdout):
        assert r"ValueError: [/x] \x1b[2J" in text
    assert "99" in run("show", 99, code=4).stderr
    assert "slow" in run("dashboard").stdout


def test_steering(run, filled):
    refused = run("cancel", 1, 3, code=1)
    assert (refused.stdout, "job 1 is completed" in refused.stderr) == ("Cancelled 1 job.\n", True)
    run("cancel", 99, 4, code=4)
    assert states(run) == {1: "completed", 2: "dead", 3: "cancelled", 4: "cancelled"}
    assert run("replay", "--queue", "slow").stdout == "Replayed 2 jobs.\n"
    run("replay", 2)
    run("purge", 2, code=1)
    run("purge", 1)
    assert states(run) == {2: "pending", 3: "pending", 4: "pending"}
    assert run("cancel", "--all").stdout == "Cancelled 3 jobs.\n"
    assert run("purge", "--state", "cancelled").stdout == "Purged 3 jobs.\n"
    assert states(run) == {}


def test_pause_and_resume(run, filled):
    def paused():
        holds = json.loads(run("stats", "--json").stdout)["holds"]
        return [hold["queue"] for hold in holds if hold["reason"] == "pause"]

    run("pause", "--queue", "slow")
    assert paused() == ["slow"]
    assert "Still paused: queue 'slow'" in run("resume", "--queue", "slwo").stderr
    assert "Resumed" in run("resume", "--queue", "slow").stdout
    assert paused() == []


@pytest.mark.parametrize("command", ["cancel", "replay", "purge", "pause", "resume"])
@pytest.mark.parametrize(
    "selection",
    [
        [],
        [""],
        ["--task", ""],
        ["--queue", "q", "--key", ""],
        ["--queue", "q", "--state", ""],
        ["--queue", "q", "--parent", ""],
        [1, "--queue", "q"],
        [1, "--all"],
    ],
)
def test_nothing_acts_on_everything_by_accident(run, command, selection):
    assert "Error" in run(command, *selection, code=2).stderr


@pytest.mark.parametrize(
    "command",
    [
        "stats",
        "jobs",
        "show 1",
        "dashboard",
        "cancel 1",
        "replay 1",
        "purge --all",
        "pause --key k",
    ],
)
def test_a_mistyped_path_creates_nothing(run, command):
    assert "jbos.db" in run(*command.split(), "--db", "jbos.db", code=3).stderr
    assert os.listdir() == ["shop.py"]


def test_migrate_makes_the_tables_in_a_schema(run, postgres_url, cluster):
    where = ("--db", postgres_url, "--schema", "jobs")
    assert "schema jobs" in run("stats", *where, code=3).stderr
    assert cluster.password not in run("migrate", *where).output
    run("stats", *where)
    run("stats", "--db", postgres_url, code=3)


def test_a_url_in_the_wrong_place_is_not_echoed_with_its_password(run):
    assert "hunter2" not in run("stats", "postgresql://me:hunter2@127.0.0.1/app", code=2).output


def test_the_hint_for_a_foreign_scheme_is_not_masked(run):
    hint = run("stats", "--db", "mysql://me:hunter2@db.invalid/app", code=2).stderr
    assert "postgresql://user@host/database" in hint and "hunter2" not in hint


def test_text_that_the_output_cannot_encode_is_escaped(run):
    run("enqueue", "shop:echo", '{"text": "宽"}')
    assert r"\u5bbd" in CliRunner("cp1252").invoke(main, "jobs", catch_exceptions=False).stdout


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("command", ["stats", "dashboard"])
def test_a_full_output_gives_one_line(run, command):
    run("migrate")
    with open("/dev/full", "w") as full:
        arguments = [sys.executable, "-m", "actors", command]
        done = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    [line] = done.stderr.splitlines()
    assert (done.returncode, "cannot write the output" in line) == (1, True)


def test_option_flags(run):
    flags = ("--queue", "q", "--priority", -3, "--key", "k", "--unique-key", "u")
    first = run("enqueue", "shop:add", '{"a": 1}', *flags, "--run-at", "2099-01-01T02:00+02:00")
    again = run("enqueue", "shop:add", '{"a": 2}', *flags)
    assert (first.stdout, again.stdout) == ("1\n", "1\n")
    run("enqueue", "shop:add", '{"a": 3}', "--depends-on", 1)
    blocked, job = listed(run)
    assert blocked["state"] == "blocked"
    assert (job["queue"], job["priority"], job["key"], job["unique_key"]) == ("q", -3, "k", "u")
    assert job["run_at"] == "2099-01-01T00:00:00+00:00"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shop:ad"], "did you mean 'add'"),
        (["shop"], "MODULE:TASK"),
        (["shop:add"], "'a' is missing"),
        (["shop:add", "{a: 1}"], "not valid JSON at column 2"),
        (["shop:add", '{"a": "1"}'], "argument 'a'"),
        (["shop:add", '{"a": 1}', "--delay", "soon"], "not a duration"),
        (["shop:add", '{"a": 1}', "--run-at", "2099-01-01"], "no time zone"),
        (["shop:add", "--file", "-", "--unique-key", "u"], "merge all lines"),
        (["shop:keyed"], "--key"),
    ],
)
def test_a_bad_call_creates_nothing(run, sqlite_url, arguments, message):
    assert message in run("enqueue", *arguments, code=2).stderr
    assert not os.path.exists(sqlite_url)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_lines_as_editors_save_them(run, encoding, newline):
    lines = [
        '{"task": "echo", "arguments": {"text": "é\u2028"}, "priority": 2}',
        " ",
        '{"task": "shop.add", "arguments": {"a": 1}, "delay": "1h"}',
    ]
    content = newline.join(lines).encode(encoding)
    assert run("enqueue", "shop", "-f", "-", "--priority", 7, stdin=content).stdout == "1\n2\n"
    assert [(job["arguments"], job["priority"], job["state"]) for job in listed(run)] == [
        ({"a": 1}, 7, "scheduled"),
        ({"text": "é\u2028"}, 2, "pending"),
    ]


def test_lines_as_pandas_writes_them_from_a_table_with_gaps(run):
    for line in (
        b'{"task":"add","arguments":{"a":20.0},"priority":5.0,"queue":null,"depends_on":null}',
        b'{"task":"add","arguments":{"a":1},"priority":null,"queue":"b","depends_on":[1.0]}',
    ):
        run("enqueue", "shop", "--priority", 7, "-f", "-", stdin=line)
    assert [
        (repr(x["arguments"]), x["priority"], x["queue"], x["depends_on"]) for x in listed(run)
    ] == [
        ("{'a': 1}", 7, "b", [1]),
        ("{'a': 20}", 5, "default", []),
    ]


def test_every_bad_line_is_named_and_nothing_is_stored(run):
    run("migrate")
    good = '{"task": "add", "arguments": {"a": 1}}'
    bad = {
        '{"task": "add"': "not valid JSON",
        "[1]": "expected",
        '{"task": "ad"}': "did you mean 'add'",
        '{"task": "add", "arguments": {"a": 1.5}}': "argument 'a'",
        '{"task": "add", "arguments": {"a": 1, "a": 2}}': "twice",
        '{"task": "add", "arguments": {"a": NaN}}': "NaN",
        '{"task": "add", "arguments": {"a": 1}, "priorty": 1}': "did you mean 'priority'",
        '{"task": "add", "arguments": {"a": 1}, "run_at": "2099-01-01"}': "run_at",
        '{"task": "add", "arguments": {"a": 1}, "delay": "soon"}': "delay: 'soon' is not",
        '{"task": "add", "arguments": {"a": 1}, "self": 1}': "unknown option 'self'",
        "[" * 100_000: "nested",
    }
    done = run("enqueue", "shop", "-f", "-", stdin="\n".join([good, *bad]), code=2)
    *reports, summary = done.stderr.splitlines()
    for number, (report, cause) in enumerate(zip(reports, bad.values(), strict=True), 2):
        assert f"line {number}: " in report
        assert cause in report
    assert "11 of 12" in summary

    orphan = '{"task": "add", "arguments": {"a": 1}, "depends_on": [99]}'
    assert "line 3" in run("enqueue", "shop", "-f", "-", stdin=f"{good}\n\n{orphan}", code=2).stderr
    latin = f"{good}\né".encode("latin-1")
    assert "line 2: not UTF-8" in run("enqueue", "shop", "-f", "-", stdin=latin, code=2).stderr
    assert "JSON array" in run("enqueue", "shop", "-f", "-", stdin=f"[{good}]", code=2).stderr
    assert listed(run) == []


def test_every_command_has_help_and_a_misspelt_one_a_suggestion(run):
    for command in main.list_commands(None):
        assert f"actors {command}" in run(command, "--help").stdout
    assert "'stats'" in run("stast", code=2).stderr


def test_load_tests_need_nothing_of_the_command_line():
    code = "import sys, actors.load; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "actors.cli" not in loaded


def test_a_command_loads_no_other():
    code = "import sys, actors.cli; actors.cli.main.get_command(None, 'stats'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"actors.dashboard", "actors.load", "actors.cli.worker", "rich.console"} & {*loaded}


def test_help_and_a_snapshot_need_nothing_that_only_unix_has(run):
    program = """
import signal, sys, trio, click
sys.modules.update(dict.fromkeys(["termios", "tty", "resource"]))
for name in "HUP KILL STOP CONT CHLD QUIT USR1 USR2 WINCH TSTP".split():
    delattr(signal, f"SIG{name}")
import actors.dashboard, actors.load
from actors.cli import main
main(["--help"], standalone_mode=False)
main(["dashboard"])
"""
    run("enqueue", "shop:add", '{"a": 1}', "--queue", "slow")
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "Run a load test" in output
    assert "slow" in output


def test_the_demo_prints_a_snapshot_and_leaves_nothing(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with closing(Shell(tmp_path, "unused.db")) as shell:
        done = shell.run("demo", "--seconds", 1.5)
    assert "thumbnail" in done.stdout
    assert done.stderr == ""
    assert os.listdir(scratch) == []
    assert not (tmp_path / "unused.db").exists()


def test_the_demo_cleans_up_after_a_hang_up(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with closing(Shell(tmp_path, "unused.db")) as shell:
        demo = shell.start("demo", "--seconds", "10m")
        until(lambda: list(tmp_path.glob("actors-demo-*")))
        demo.send_signal(signal.SIGHUP)
        assert demo.wait(60) == 0
    assert not list(tmp_path.glob("actors-demo-*"))


def test_on_a_dumb_terminal_the_demo_runs_before_it_prints(monkeypatch):
    async def note_the_time(client):
        printed_at.append(time.monotonic())

    printed_at, began = [], time.monotonic()
    monkeypatch.setattr("actors.dashboard.run_dashboard", note_the_time)
    monkeypatch.setenv("TERM", "dumb")
    outer, inner = pty.openpty()
    with open(outer), open(inner, "w") as terminal, redirect_stdout(terminal):
        main(["demo", "--seconds", "1"], standalone_mode=False)
    assert printed_at[0] - began >= 1


OWN_TYPE = """
import actors, cattrs

class Cents:
    def __init__(self, count): self.count = count
    def __eq__(self, other): return self.count == other.count

converter = cattrs.Converter()
converter.register_structure_hook(Cents, lambda text, _: Cents(int(text.removesuffix("c"))))
converter.register_unstructure_hook(Cents, lambda value: f"{value.count}c")

@actors.task
def pay(amount: Cents) -> None: ...
"""


def test_enqueue_reads_own_types_with_a_converter(run, tmp_path):
    (tmp_path / "shop.py").write_text(OWN_TYPE)
    with_converter = ("enqueue", "shop:pay", "--converter", "shop:converter")
    run(*with_converter, '{"amount": "5c"}')
    assert "amount" in run(*with_converter, '{"amount": "lots"}', code=2).stderr
    for wrong in ("shop", "shop:pay", "shop:missing"):
        refusal = run("enqueue", "shop:pay", "--converter", wrong, code=2)
        assert "not a cattrs.Converter" in refusal.stderr
    assert [job["arguments"] for job in listed(run)] == [{"amount": "5c"}]


def test_tags_filters_and_run_now(run, filled):
    def ids(*filters):
        return [job["id"] for job in listed(run, *filters)]

    debounce = "--unique-key", "u", "--on-duplicate", "replace", "--delay", "2h"
    options = "--tag", "a", "--tag", "\x1b[2J", "--timeout", "1m", "--depends-on", 1
    run("enqueue", "shop:add", '{"a": 1}', *options, *debounce, "--max-delay", "1h")
    shown = " ".join(run("show", 5).stdout.split())
    assert r'depends_on 1 tags ["a", "\u001b[2J"] timeout 60 s' in shown
    assert ids("--tag", "a") == ids("--unique-key", "u") == [5]
    assert ids("--error", "[/x]", "--since", "2h", "--until", "2999-01-01") == [2]
    assert ids("--until", "2h") == []
    for bad in (["--error", ""], ["--since", "2024"], ["--tag", "a", "--tag", "b"]):
        assert bad[0] in run("purge", *bad, code=2).stderr
    assert "job 1 is completed" in run("run-now", 5, 1, code=1).stderr
    assert states(run)[5] == "pending"
    assert "Cancelled 1 job" in run("cancel", "--tag", "a").stdout


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        *(("pause", flag, "a") for flag in ("--queue", "--task", "--key")),
        *(("purge", flag, "a") for flag in ("--error", "--tag", "--unique-key")),
        *(("cancel", flag, "2h") for flag in ("--since", "--until")),
        *(("jobs", flag, "1") for flag in ("--parent", "--before")),
        *(("limits reset", flag, "a") for flag in ("--limit", "--queue", "--task", "--key")),
        ("replay", "--state", "dead"),
    ],
)
def test_a_repeated_filter_is_refused(run, command, flag, value):
    refusal = run(*command.split(), flag, value, flag, value, code=2).stderr
    assert flag in refusal and "give it once" in refusal
