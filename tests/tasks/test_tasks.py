"""Declaring tasks, binding calls and giving them options. None of it needs a database."""

import dataclasses
import math
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

import actors
from actors.tasks.decorator import TaskOptions


@actors.task
async def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


async def plain() -> None: ...


async def test_calling_a_task_runs_the_function():
    assert await add(1, b=2) == 3
    assert actors.task(lambda x: x * 2)(4) == 8
    assert (add.__name__, add.__doc__) == ("add", "Add two numbers.")


def test_the_default_policy():
    policy = add.policy
    assert policy.name == add.name == "tests.tasks.test_tasks.add"
    assert (policy.queue, policy.priority, policy.fail_fast) == ("default", 0, True)
    assert policy.timeout is None
    assert policy.retry == actors.Retry(
        attempts=20, base=1.0, cap=300.0, retry_after_cap=3600.0, on=(Exception,), never_on=()
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.priority = 1


def test_the_decorator_takes_exactly_the_fields_of_the_policy():
    fields = {field.name for field in dataclasses.fields(actors.TaskPolicy)}
    # `finalize` is a parameter of its own overload, since it decides the result's type.
    assert {*TaskOptions.__annotations__, "finalize"} == fields


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("queue", ""),
        ("queue", "a\0b"),
        ("queue", "é" * 128),
        ("priority", 1.5),
        ("priority", True),
        ("priority", 2**63),
        ("timeout", 0),
        ("timeout", "5"),
        ("timeout", math.nan),
        ("retry", 5),
        ("rate_limit", "fast"),
        ("rate_limit", "0/s"),
        ("max_concurrent", -1),
        ("max_in_flight", -1),
        ("retry_budget", 3),
        ("breaker", True),
        ("finalize", plain),
        ("abort", lambda: None),
        ("runs_in", "processes"),
        ("runs_in", "process"),
        ("fail_fast", "no"),
    ],
)
def test_a_bad_policy_names_the_task_and_the_option(option, value):
    with pytest.raises(actors.ConfigError, match=rf"'tests\.tasks\.test_tasks\.plain'.*{option}="):
        actors.task(**{option: value})(plain)


def test_a_misspelt_option_gets_the_nearest_name():
    with pytest.raises(actors.ConfigError, match="did you mean 'priority'"):
        actors.task(priorty=1)(plain)
    with pytest.raises(actors.ConfigError, match="did you mean 'unique_key'"):
        add.bind(1).options(uniquekey="k")


def test_a_name_may_take_255_bytes():
    assert len(actors.task(name="n" * 255)(plain).name) == 255
    with pytest.raises(actors.ConfigError, match="255"):
        actors.task(name="n" * 256)(plain)


@pytest.mark.parametrize(
    "options", [{"attempts": 0}, {"base": -1}, {"cap": math.nan}, {"on": (int,)}, {"never_on": 3}]
)
def test_a_bad_retry_is_refused(options):
    with pytest.raises(actors.ConfigError, match=next(iter(options))):
        actors.Retry(**options)


def test_only_functions_can_be_tasks():
    def generator():
        yield

    with pytest.raises(actors.ConfigError, match="generator"):
        actors.task(generator)
    with pytest.raises(actors.ConfigError, match="name="):
        actors.task("resize")


@pytest.mark.parametrize("arguments", [["shop/mail.py"], ["-m", "shop.mail"]])
def test_a_script_names_its_tasks_as_an_import_would(tmp_path, arguments):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    source = "import actors\n@actors.task\ndef send(): ...\nprint(send.name)"
    (tmp_path / "shop/mail.py").write_text(source)
    output = subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)
    assert output == "shop.mail.send\n"


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2, 3), {}), ((1,), {"a": 1}), ((1,), {"c": 1})]
)
def test_bind_checks_the_signature(args, kwargs):
    add.bind(1), add.bind(1, 2), add.bind(1, b=2)  # Shapes seen before must not excuse others.
    with pytest.raises(actors.PayloadError, match=r"test_tasks\.add") as caught:
        add.bind(*args, **kwargs)
    assert isinstance(caught.value, TypeError)


@pytest.mark.parametrize(
    "options",
    [
        {"delay": -1},
        {"delay": math.inf},
        {"delay": 1, "run_at": datetime.now(UTC)},
        {"run_at": datetime(2030, 1, 1)},
        {"run_at": 1e9},
        {"expires_in": timedelta(0)},
        {"key": 7},
        {"key": "k" * 1001},
        {"unique_key": ""},
        {"unique_key": "\ud800"},
        {"on_duplicate": "merge"},
        {"depends_on": 3},
        {"depends_on": ["3"]},
        {"headers": {"a": 1}},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_bad_call_option_names_the_task_and_the_option(options):
    with pytest.raises(actors.ConfigError, match=rf"test_tasks\.add.*{next(iter(options))}"):
        add.bind(1).options(**options)


def test_every_error_is_an_actors_error():
    names = "ConfigError PayloadError JobFailed JobCancelled JobNotFound DuplicateJob QueueFull"
    for name in [*names.split(), "StoreError"]:
        assert issubclass(getattr(actors, name), actors.ActorsError)


def test_there_is_no_current_job_outside_a_handler():
    with pytest.raises((RuntimeError, actors.ActorsError), match="inside a job"):
        actors.current_job()


@pytest.mark.parametrize("converter", ["json", {}])
def test_a_converter_is_checked_where_there_is_no_client(converter):
    task = actors.task(lambda: None, name="nothing")
    with pytest.raises(actors.ConfigError, match="give a cattrs"):
        task.bind_json({}, converter=converter)
    with pytest.raises(actors.ConfigError, match="give a cattrs"):
        actors.enqueue_on(None, [task.bind()], converter)
