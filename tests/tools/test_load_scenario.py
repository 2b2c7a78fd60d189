"""Scenario files give a scenario or a clear error."""

import copy
import json
import random
import statistics
import tomllib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import actors
from actors.load import parse_scenario, read_scenario
from actors.load.producers import arrivals
from actors.load.scenario import Producer, RunTime

DISK = "\n[limits.disk]\nmax_concurrent = 5\n"
EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "load").glob("*.toml"))
BASE = '[[producers]]\ntasks = "mail"\ncount = 1\n[tasks.mail]\n'
fuzz = settings(
    derandomize=True,
    database=None,
    max_examples=100,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sede = 1\n" + BASE, "unknown key sede; did you mean 'seed'?"),
        (BASE + "rate_limt = 1", "tasks.mail.rate_limt; did you mean 'rate_limit'?"),
        (BASE + "seed = 1", "unknown key tasks.mail.seed"),
        (BASE + "retry = { atempts = 1 }", "tasks.mail.retry.atempts; did you mean 'attempts'?"),
        (BASE + "retry = { attempts = 0 }", "tasks.mail.retry: attempts=0 is not valid"),
        (BASE + 'rate_limit = "9 a second"', "tasks.mail.rate_limit: rate='9 a second'"),
        (BASE + 'run_time = "5ms"', "tasks.mail.run_time = '5ms' is not valid: give seconds"),
        (BASE + "run_time = nan", "tasks.mail.run_time = nan"),
        (BASE + "failure_rate = 5", "give a fraction from 0 to 1"),
        (BASE + "workflow = { step = 1 }", "tasks.mail.workflow.step; did you mean 'steps'?"),
        (BASE + 'workflow.calls = { task = "mail", count = 1 }', "its own descendant"),
        (BASE + 'workflow = { signals = 1, calls = { task = "mail", count = 1 } }', "no child is"),
        (BASE + 'workflow = { pays = true, calls = { task = "mail", count = 1 } }', "pays cannot"),
        (BASE + 'workflow = {}\nchildren = { task = "mail", count = 1 }', "write workflow.calls"),
        (BASE + 'ordered = "strict"', "tasks.mail is ordered by key, so give"),
        (BASE + 'runs_in = "thread"', "write thread = true"),
        (BASE + 'runs_in = "process"\nworkflow = {}', "runs_in cannot go with workflow"),
        (BASE + 'limits = "disk"', "add a table [limits.disk]"),
        (BASE + "[limits.disk]", "limit 'disk': give it a rate, a max_concurrent or both"),
        (BASE + 'limits = "dsk"' + DISK, "did you mean 'disk'?"),
        (BASE + "cost.disk = 1" + DISK, "tasks.mail.cost needs the task to have limits"),
        (BASE + 'limits = "disk"\ncost.dsk = 1' + DISK, "did you mean 'disk'?"),
        (BASE + 'limits = "disk"\ncost.disk = [1, 6]' + DISK, "admits at most 5 at once"),
        (BASE + 'limits = "disk"\ncost.disk = [3, 1]' + DISK, "the least and the most"),
        (BASE + 'limits = "disk"' + DISK + "per_key = true", "tasks.mail has limits per key"),
        (BASE + "batch = {}\nworkflow = {}", "tasks.mail.batch cannot go with workflow"),
        (BASE + "keys = true", "tasks.mail.keys = True"),
        (
            BASE + "run_time = { mean = 1 }",
            "tasks.mail.run_time: the key 'distribution' is missing",
        ),
        (BASE + 'children = { task = "mail", count = 1 }', "its own descendant"),
        (BASE + "max_concurrent_per_key = 1", "tasks.mail has limits per key"),
        (BASE + 'use = "no_such_module:f"', "tasks.mail.use = 'no_such_module:f'"),
        (BASE + 'use = "json:lods"', "did you mean 'loads'?"),
        (BASE + 'use = "json:loads"', "it is not an @actors.task"),
        (BASE + 'use = "a:b"\nrun_time = 1', "tasks.mail.run_time cannot go with use"),
        (BASE + '[[faults]]\nkind = "kil"', "faults[0].kind = 'kil' is not valid: did you mean"),
        (BASE + '[[faults]]\nkind = "stop"\nat = 1', "faults[0]: a fault of kind 'stop' needs"),
        (BASE + '[[faults]]\nkind = "kill"\nat = 1\nworker = 2', "faults[0].worker = 2"),
        (BASE + "[queues.defalt]", "did you mean 'default'?"),
        (BASE + 'queue = "a"\n[tasks.b]\n[workers]\nqueues = "default"', "no worker serves"),
        (BASE + "[expect]\nwait.p90 = 1", "unknown key expect.wait.p90"),
        (BASE + '[expect]\ntask = "male"', "did you mean 'mail'?"),
        (BASE.replace('"mail"', '"mial"'), "producers[0].tasks = 'mial'"),
        (BASE.replace("count", "rate"), "producers[0]: duration goes with rate"),
        (BASE + '"\\u001b[2J" = 1', "unknown key tasks.mail.\\x1b[2J"),
        (BASE + "keys =\xa01", "line 5, column 7): keys =\\xa01"),
        (BASE + "keys = ", "not valid TOML"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("seed = " + "9" * 5000, "not valid TOML", id="long"),
        pytest.param("seed = [0x" + "f" * 5000 + "]", "seed = ", id="huge"),
        ("", "the key 'tasks' is missing"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fix(text, words):
    with pytest.raises(actors.ConfigError, match=r"^mine\.toml: ") as caught:
        parse_scenario(text, "mine.toml")
    assert words in str(caught.value)


def test_files_as_editors_save_them(tmp_path):
    path = tmp_path / "saved.toml"
    with pytest.raises(actors.ConfigError, match=r"saved\.toml: No such file"):
        read_scenario(path)
    path.write_text(BASE, encoding="utf-8-sig", newline="\r\n")
    assert read_scenario(path) == parse_scenario(BASE, path)
    path.write_text(BASE, encoding="utf-16")
    with pytest.raises(actors.ConfigError, match="save it as UTF-8"):
        read_scenario(path)


def test_arrivals_follow_the_seed_and_the_ramp():
    ramp = Producer({"a": 1}, rate=0, ramp_to=2000, start=5, duration=10)
    times = list(arrivals(ramp, random.Random(1)))
    assert (
        times == sorted(arrivals(ramp, random.Random(1))) != list(arrivals(ramp, random.Random(2)))
    )
    assert len(times) == pytest.approx(10_000, rel=0.05)
    assert sum(at < 10 for at in times) == pytest.approx(2500, rel=0.1)
    bursts = Producer({"a": 1}, count=2, every=2, start=1, duration=4)
    assert list(arrivals(bursts, random.Random())) == [1, 1, 3, 3]


@pytest.mark.parametrize("distribution", ["fixed", "uniform", "exponential", "lognormal"])
def test_run_times_have_their_mean(distribution):
    times = (RunTime(distribution, 3).at((n + 0.5) / 5000) for n in range(5000))
    assert statistics.fmean(times) == pytest.approx(3, rel=0.01)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_toml(k)} = {as_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)


def places(value):
    """Each table or array in a document, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


DOCUMENTS = [tomllib.loads(path.read_text()) for path in EXAMPLES]
WORDS = sorted({key for each in DOCUMENTS for _, key in places(each) if isinstance(key, str)})
words = st.sampled_from([*WORDS, "burst", "worker", "queues", "optional", "sigma"]) | st.text()
values = st.recursive(
    st.integers() | st.floats() | st.booleans() | st.dates() | st.times() | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=4,
)


def assert_scenario_or_clear_error(text):
    outcome = None
    try:
        outcome = parse_scenario(text, "f.toml").scaled(0.5)
    except actors.ConfigError as error:
        assert str(error).startswith("f.toml: ") and str(error).isprintable()
    assert outcome is None or outcome.duration >= 0


@fuzz
@given(st.sampled_from(DOCUMENTS), st.data())
def test_fuzz_keys_and_values(document, data):
    document = copy.deepcopy(document)
    spots = list(places(document))
    holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    match data.draw(st.sampled_from(["set", "add", "drop"])):
        case "drop":
            del holder[key]
        case "add" if isinstance(holder, dict):
            holder[data.draw(words)] = data.draw(values)
        case _:
            holder[key] = data.draw(values)
    assert_scenario_or_clear_error(
        "\n".join(f"{as_toml(name)} = {as_toml(value)}" for name, value in document.items())
    )


@fuzz
@given(st.sampled_from(EXAMPLES), st.integers(0, 1200), st.integers(0, 20), st.text(max_size=5))
def test_fuzz_text(path, at, cut, typed):
    text = path.read_text()
    assert_scenario_or_clear_error(text[:at] + typed + text[at + cut :])
