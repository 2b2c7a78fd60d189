"""Values with no annotation, the values of frameworks, and JSON that other programs write."""

import json
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, NewType
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
import sqlalchemy.orm
from django.utils.functional import lazystr
from hypothesis import given, settings
from hypothesis import strategies as st

import actors
from actors.ops import actions
from actors.tasks.codec import DEFAULT_CODEC
from actors.testing import open_test_client, run_job
from tests.tasks.test_conversion import UNANNOTATED, Money, echo, run

zones = st.sampled_from([None, UTC, ZoneInfo("Europe/Helsinki")])
words = st.sampled_from(["$actors", "$type", "value", "date", "tuple", "dict", "Counter"])
leaves = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), words, st.binary()),
    *(st.datetimes(datetime(1950, 1, 1), datetime(2100, 1, 1), timezones=zones), st.dates()),
    *(st.times(), st.timedeltas(), st.uuids(), st.decimals(allow_nan=False)),
)
keys = st.one_of(words, st.integers(), st.dates(), st.tuples(st.uuids()), st.frozensets(words))
values = st.recursive(
    leaves,
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3), st.tuples(inner, inner), st.sets(keys, max_size=1)),
        *(st.dictionaries(words, inner, max_size=3), st.dictionaries(keys, inner, max_size=3)),
    ),
    max_leaves=8,
)


@dataclass
class Event:
    details: Any


def through_the_store(value, kind):
    return DEFAULT_CODEC.read_result(DEFAULT_CODEC.write(value, kind, "it")[0], kind, "it")


def with_types(value):
    if isinstance(value, dict):
        return dict, [with_types(pair) for pair in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [with_types(each) for each in value]
    return type(value), value if isinstance(value, set | frozenset) else repr(value)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(values)
def test_any_value_arrives_as_sent_wherever_no_annotation_speaks(value):
    for kind, whole in [
        (Any, value),
        (dict, {"a": value, 1: value}),
        (dict[str, Any] | str, {"a": value}),
        (list, [value]),
    ]:
        assert with_types(through_the_store(whole, kind)) == with_types(whole)
    assert with_types(through_the_store(Event(value), Event).details) == with_types(value)


async def test_arguments_and_results_with_no_annotation(client):
    value = {"at": datetime(2030, 1, 2, tzinfo=UTC), "ids": {UUID(int=1)}, "pair": (b"a", 1)}
    task = echo(UNANNOTATED)
    assert await run(client, task.bind(value)) == value
    [info] = await client.find()
    assert info.arguments["value"]["pair"] == {
        "$actors": "tuple",
        "value": [{"$actors": "bytes", "value": "YQ=="}, 1],
    }
    assert await client.job(info.id).result() == value
    assert await run(client, task.bind_json(info.arguments)) == value


@pytest.mark.parametrize(
    "data",
    [
        {"$type": "datetime", "value": "2030-01-02"},
        {"$type": "tuple", "value": [1]},
        {"$actors": "os.system", "value": "true"},
        {"$actors": ["date"], "value": 1},
        ["Counter", {"a": 1}],
    ],
)
def test_data_that_only_resembles_a_marked_value_is_read_as_it_is(data):
    assert DEFAULT_CODEC.read(data, Any, "it") == data


@pytest.mark.parametrize("kind", [Any, list])
def test_a_marked_value_that_is_not_of_its_type_is_refused(kind):
    with pytest.raises(actors.PayloadError, match="cannot be read"):
        DEFAULT_CODEC.read([{"$actors": "date", "value": "soon"}], kind, "it")


class Tagged(pydantic.BaseModel):
    details: dict[str, Any]


@pytest.mark.parametrize("kind", [Any, dict, dict[str, Any], dict[str, dict], Event, Tagged])
@pytest.mark.parametrize(
    "text",
    [
        '{"details":{"$actors":"date","value":"2030-01-02"}}',
        '{"details":{"value":[["a",{"$actors":"set","value":[1]}]],"$actors":"dict"}}',
    ],
)
def test_what_an_earlier_release_stored_in_the_shape_of_a_mark_is_plain_data(text, kind):
    value = DEFAULT_CODEC.read_result(text, kind, "it")
    for each in (value, through_the_store(value, kind)):
        assert with_types(getattr(each, "__dict__", each)) == with_types(json.loads(text))


async def test_a_job_that_is_enqueued_again_keeps_its_types(client):
    task = echo(UNANNOTATED)
    info = await (await client.enqueue(task.bind(date(2030, 1, 2)))).info()
    await actions.enqueue_again(client, actions.JobRef(info.id, info.task), info.arguments).run()
    async with actors.open_worker(client, [task]):
        assert await client.job(info.id + 1).result() == date(2030, 1, 2)


@pytest.mark.parametrize("kind", [list[date] | str, NewType("Days", list[date])])
def test_an_annotated_value_is_stored_with_no_marks(kind):
    assert DEFAULT_CODEC.write([date(2030, 1, 2)], kind, "it")[0] == '["2030-01-02"]'


class Visit(pydantic.BaseModel):
    on: date
    fees: dict[int, Decimal]


async def test_a_signal_is_read_with_or_without_a_type():
    sent = {"on": date(2030, 1, 2), "fees": {1: Decimal("1.50")}}

    @actors.task(retry=actors.Retry(attempts=1))
    async def listen() -> None:
        job = actors.current_job()
        assert await job.receive("plain") == sent
        assert await job.receive("typed", Visit) == Visit(**sent)
        assert await job.receive("wait", timedelta) == timedelta(1)

    async with open_test_client() as client, actors.open_worker(client, [listen]):
        job = await client.enqueue(listen.bind())
        for name, value in [("plain", sent), ("typed", sent), ("wait", timedelta(1))]:
            await job.signal(name, value)
        await job.result()


@pytest.mark.parametrize("kind", [str, str | None, str | int, Any, UNANNOTATED])
async def test_a_lazy_string_arrives_as_its_text(kind):
    received = []
    await run_job(echo(kind, received).bind(lazystr("Welcome")))
    assert with_types(received) == with_types(["Welcome"])


@pytest.mark.parametrize("kind", [dict, dict[str, list[str]], Any])
async def test_a_lazy_string_inside_a_value_does_too(kind):
    returned = await run_job(echo(kind).bind({lazystr("a"): [lazystr("b")]}))
    assert json.dumps(returned) == '{"a": ["b"]}'


class Base(sqlalchemy.orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: sqlalchemy.orm.Mapped[int] = sqlalchemy.orm.mapped_column(primary_key=True)


@pytest.mark.parametrize("kind", [UNANNOTATED, int, Order])
async def test_a_model_instance_is_refused_with_what_to_pass(kind):
    with pytest.raises(actors.PayloadError, match=r"Order is a model.*pass its primary key"):
        await run_job(echo(kind).bind(Order(id=1)))


async def test_the_advice_on_a_converter_names_the_annotation_that_it_needs():
    with pytest.raises(actors.PayloadError, match="name its class in the annotation"):
        await run_job(echo(str).bind(Money(1)))


@pytest.mark.parametrize(
    ("kind", "data", "value"),
    [(int, 20.0, 20), (int | None, -0.0, 0), (list[int], [1.0], [1]), (float | int, 2.0, 2.0)],
)
async def test_foreign_json_may_write_an_int_as_a_float(kind, data, value):
    assert repr(await run_job(echo(kind).bind_json({"value": data}))) == repr(value)


@pytest.mark.parametrize(("kind", "data"), [(int, 20.5), (int, 2.0**53), (int, "20"), (bool, 1.0)])
def test_but_nothing_that_would_change_or_may_have_lost_digits(kind, data):
    with pytest.raises(actors.PayloadError, match="expected"):
        echo(kind).bind_json({"value": data})
