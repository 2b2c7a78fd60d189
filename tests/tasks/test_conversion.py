"""What the handler receives equals what was bound, or the call is refused."""

import decimal
import enum
import math
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import cattrs
import cattrs.strategies
import pydantic
import pytest
from django.db.models import IntegerChoices, TextChoices
from django.utils.safestring import SafeString
from typing_extensions import TypeAliasType

import actors
from actors.testing import open_test_client, run_job
from tests.support.waiting import result

T = TypeVar("T")
UserId = NewType("UserId", int)
UNANNOTATED = object()
HELSINKI = ZoneInfo("Europe/Helsinki")


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 3


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Blank(pydantic.BaseModel):
    pass


class Dated(pydantic.BaseModel):
    on: date

    @pydantic.model_validator(mode="before")
    @classmethod
    def pass_on(cls, data):
        return data


@dataclass(frozen=True)
class Point:
    x: int
    y: float = 0.0


@dataclass(frozen=True)
class NamedPoint(Point):
    name: str = ""


@dataclass
class Tree:
    label: str
    children: list["Tree"] = field(default_factory=list)


@dataclass
class Box(Generic[T]):
    item: T


@attrs.define
class Invoice:
    total: Decimal
    due: date | None


class Account(pydantic.BaseModel):
    id: UUID
    opened: datetime
    tags: set[str]


class Pair(NamedTuple):
    name: str
    day: date


class Movie(TypedDict):
    title: str
    seen: date


class Money:
    def __init__(self, cents):
        self.cents = cents


class Patch(pydantic.BaseModel):
    id: UUID = pydantic.Field(default_factory=uuid4)
    title: str | None = None
    note: str | None = None


class Closed(pydantic.BaseModel, extra="forbid", frozen=True):
    title: str | None = None
    at: datetime | None = None


class Agenda(pydantic.BaseModel):
    patches: dict[int, tuple[Patch, ...]] = {}
    closed: Closed | None = None
    alarms: list[time] = []
    anything: Any = None
    _cursor: int = 0


class Renamed(pydantic.BaseModel):
    user: str = pydantic.Field(validation_alias="userName")
    age: int = pydantic.Field(default=0, serialization_alias="years")
    city: str = pydantic.Field(default="", validation_alias=pydantic.AliasPath("address", 0))
    site: pydantic.HttpUrl | None = None


class Login(pydantic.BaseModel):
    token: pydantic.SecretStr


class Planet(enum.Enum):
    EARTH = (5.97e24, (1, 2))
    LANDING = date(1969, 7, 20)


class Mode(enum.StrEnum):
    FAST = "fast"


class Size(TextChoices):
    SMALL = "s", "Small"


class Stars(IntegerChoices):
    ONE = 1, "Poor"


class Ratio(float, enum.Enum):
    HALF = 0.5


class Moment(datetime):
    pass


class Loose(pydantic.BaseModel, use_enum_values=True):
    total: float = 0
    weights: dict[str, float] = {"a": 1}
    checked: float = pydantic.Field(default=0, validate_default=True)
    mode: Mode = Mode.FAST
    sizes: Sequence[int] | None = None


class Seasons(tzinfo):
    def utcoffset(self, when):
        return when and timedelta(hours=2 if 3 < when.month < 11 else 1)


@dataclass
class Counted:
    label: str = field(compare=False)
    hits: int = field(default=0, init=False, compare=False)

    @cached_property
    def title(self):
        return self.label.title()


@dataclass
class Twin:
    x: int
    y: float = 0.0


@attrs.define
class Tracked:
    hits: int = attrs.field(default=0, init=False, eq=False)


Couple = TypeAliasType("Couple", tuple[T, T], type_params=(T,))


def changed(value, **attributes):
    for name, each in attributes.items():
        setattr(value, name, each)
    return value


def echo(kind, received=None):
    async def function(value):
        if received is not None:
            received.append(value)
        return value

    if kind is not UNANNOTATED:
        function.__annotations__ = {"value": kind, "return": kind}
    return actors.task(function, name="echo")


def nested(depth):
    return [nested(depth - 1)] if depth else 0


async def run(client, call):
    async with actors.open_worker(client, [call.task]):
        return await result(await client.enqueue(call))


@pytest.fixture
async def memory():
    async with open_test_client() as client:
        yield client


KEPT = [
    (int, -(2**80)),
    (float, -0.0),
    (float, math.nan),
    (float, -math.inf),
    (str, '\0 "%s" \\ \ud800 é 😀'),
    (bool, False),
    (None, None),
    (bytes, bytes(range(256))),
    (UserId, 7),
    (Annotated[int, "pixels"], 7),
    (Literal["a", 1], 1),
    (int | str, "1"),
    (float | int, 1),
    (date | None, None),
    (list[int] | str, "12"),
    (str | Path, Path("a")),
    (Path | str, "a"),
    (dict[str, Any] | str, {"$type": "str", "value": "a"}),
    (dict | list, {"$type": None, "value": {"$type": "Money", "value": 5}}),
    (list[bytes | str], [b"abc", "abcd"]),
    (date | datetime, datetime(2030, 1, 1)),
    (Colour | str, Colour.RED),
    (str | Mode, Mode.FAST),
    (list[int | Level], [3, Level.HIGH]),
    (Blank | Dated, Dated(on=date(2030, 1, 1))),
    (Point | Tree, Tree("t")),
    (list[float], [math.nan, 1e308]),
    (tuple[int, str, date], (1, "a", date(2030, 1, 2))),
    (tuple[Point, ...], (Point(1), Point(2))),
    (tuple[()], ()),
    (set[int], {1, 2}),
    (frozenset[Colour], frozenset({Colour.RED})),
    (deque[int], deque([1])),
    (Sequence[int], [1, 2]),
    (Mapping[str, bytes], {"a": b"\xff"}),
    (dict[int, str], {1: "a"}),
    (dict[tuple[int, int], bool], {(1, 2): True}),
    (dict[UUID, list[Decimal]], {UUID(int=1): [Decimal("1.10")]}),
    (Colour, Colour.RED),
    (Level, Level.HIGH),
    (Access, Access.READ | Access.WRITE),
    (datetime, datetime(2030, 1, 2, 3, 4, 5, 6, UTC)),
    (datetime, datetime(2030, 1, 2)),
    (datetime, datetime(2030, 10, 27, 3, 30, tzinfo=HELSINKI, fold=1)),
    (time, time(1, 2, 3)),
    (timedelta, timedelta(days=-999_999, microseconds=1)),
    (Decimal, Decimal("0.1000000000000000000000000000000000001")),
    (Path, Path("a/b c")),
    (Tree, Tree("a", [Tree("b", [Tree("c")])])),
    (Box[date], Box(date(2030, 1, 2))),
    (Pair, Pair("a", date(2030, 1, 2))),
    (Movie, {"title": "a", "seen": date(2030, 1, 2)}),
    (Invoice, Invoice(Decimal("9.99"), None)),
    (Account, Account(id=UUID(int=1), opened=datetime(2030, 1, 2, tzinfo=UTC), tags={"a"})),
    (UNANNOTATED, {"a": [1, 2.5, None, True, {"b": "c"}]}),
    (Any, nested(100)),
    (float, 1),
    (Loose, Loose()),
    (Loose, changed(Loose(sizes=(1, 2)), total=3)),
    (pydantic.AwareDatetime, datetime(2030, 1, 2, tzinfo=HELSINKI)),
    (list[float], [1, 1.0]),
    (Sequence[date], (date(2030, 1, 2),)),
    (Sequence[int] | None, ()),
    (Sequence[int] | str, (1, 2)),
    (Collection[int], {1}),
    (Set[int], {1}),
    (typing.Tuple, (1, "a")),  # noqa: UP006
    (list[str] | list[date], [date(2030, 1, 2)]),
    (Point | Twin, Twin(1)),
    (Couple[date], (date(2030, 1, 2), date(2030, 1, 3))),
    (Planet, Planet.EARTH),
    (dict[Planet, Planet], {Planet.EARTH: Planet.LANDING}),
    (dict[str, int], Counter("aab")),
    (Mapping[str, int], OrderedDict(b=1, a=2)),
    (dict[str, list[int]], defaultdict(list, a=[1])),
    (Counter[str], Counter("aab")),
    (OrderedDict[str, date], OrderedDict(a=date(2030, 1, 2))),
    (defaultdict[str, int], defaultdict(int, a=1)),
    (time, time(9, tzinfo=HELSINKI)),
    (time, time(3, 30, fold=1)),
    (datetime, datetime(2030, 10, 27, 3, 30, fold=1)),
    (datetime, datetime(2030, 3, 31, 3, 30, tzinfo=HELSINKI)),
    (Fraction, Fraction(1, 3)),
    (ZoneInfo, HELSINKI),
    (IPv4Address, IPv4Address("192.0.2.1")),
    (IPv4Interface, IPv4Interface("192.0.2.1/24")),
    (Counted, changed(Counted("a"), title="cached")),
    (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
    (Renamed, Renamed(userName="a", age=3, address=["Oulu"], site="https://example.com")),
    (Agenda, Agenda(closed=Closed(at=datetime(2030, 10, 27, 3, 30, tzinfo=HELSINKI, fold=1)))),
    (Agenda, Agenda(alarms=[time(9, tzinfo=HELSINKI)])),
]


@pytest.mark.parametrize(("kind", "value"), KEPT, ids=range(len(KEPT)))
async def test_a_value_survives_as_argument_and_as_result(memory, kind, value):
    received = []
    returned = await run(memory, echo(kind, received).bind(value))
    assert [type(received[0]), type(returned)] == [type(value)] * 2
    # repr tells apart what == does not: 1 and 1.0, the zone, the sign of zero.
    if isinstance(value, Account):
        assert received[0] == returned == value
    else:
        assert repr(received[0]) == repr(returned) == repr(value)


AS_ANNOTATED = [
    (str, Mode.FAST, "fast"),
    (str, Size.SMALL, "s"),
    (str | None, SafeString("<b>"), "<b>"),
    (Path | str, SafeString("a"), "a"),
    (int, Level.HIGH, 3),
    (int, Stars.ONE, 1),
    (float, Ratio.HALF, 0.5),
    (UNANNOTATED, Size.SMALL, "s"),
    (list, [[Mode.FAST, Level.HIGH]], [["fast", 3]]),
    (Any, {"a": [OrderedDict(a=1), Counter("b")]}, {"a": [{"a": 1}, {"b": 1}]}),
    (dict[str, int], {Mode.FAST: 1}, {"fast": 1}),
    (dict[str, int], defaultdict(lambda: 7, a=1), {"a": 1}),
    (Mapping[str, int], MappingProxyType({"a": 1}), {"a": 1}),
    (set[int], frozenset({Level.HIGH}), {3}),
    (set[str], {"a": 1}.keys(), {"a"}),
    (tuple[str, date], Pair("a", date.min), ("a", date.min)),
    (tuple[str, date] | str, Pair("a", date.min), ("a", date.min)),
    (datetime, Moment(2030, 1, 2, tzinfo=HELSINKI), datetime(2030, 1, 2, tzinfo=HELSINKI)),
    (Point, Point(Level.HIGH), Point(3)),
    (Agenda, Agenda(anything=Level.HIGH), Agenda(anything=3)),
]


@pytest.mark.parametrize(("kind", "value", "plain"), AS_ANNOTATED, ids=range(len(AS_ANNOTATED)))
async def test_an_equal_value_of_another_class_arrives_as_annotated(memory, kind, value, plain):
    received = []

    @actors.task
    async def produce() -> Any if kind is UNANNOTATED else kind:
        return value

    await run(memory, echo(kind, received).bind(value))
    returned = await run(memory, produce.bind())
    assert [type(received[0]), type(returned)] == [type(plain)] * 2
    assert repr(received[0]) == repr(returned) == repr(plain)


LOOP: list[Any] = []
LOOP.append(LOOP)

REFUSED = [
    (int, 3.7),
    (int, 3.0),
    (int, "3"),
    (int, True),
    (int, 10**5000),
    (float, "1.5"),
    (float, 2**53 + 1),
    (str, None),
    (str, b"a"),
    (str, "\ud83d\ude00"),
    (bool, "false"),
    (bool, 0),
    (bytes, "YQ=="),
    (list[str], "abc"),
    (list[str], {"a": 1}),
    (list[int], [1, "2"]),
    (list[int], [True]),
    (list[int], iter([1])),
    (set[int], [1, 1]),
    (tuple[int, int], (1, 2, 3)),
    (dict[str, int], {1: 1}),
    (Literal["a"], "b"),
    (int | None, "1"),
    (Colour, "red"),
    (date, datetime(2030, 1, 2, 3)),
    (datetime, "2030-01-02"),
    (Decimal, 1.5),
    (Path, "a"),
    (Point, NamedPoint(1, 2, "lost")),
    (Point, Point("1")),
    (Point, {"x": 1}),
    (Movie, {"title": "a"}),
    (Account, {"id": 1}),
    (Money, Money(1)),
    (UNANNOTATED, Point(1)),
    (UNANNOTATED, (Point(1),)),
    (UNANNOTATED, datetime(2030, 1, 2, tzinfo=Seasons())),
    (UNANNOTATED, print),
    (Any, nested(101)),
    (Any, LOOP),
    (str, Colour.RED),
    (tuple[str, Counted], Pair("a", changed(Counted("a"), hits=3))),
    (Mapping[str, Counted], MappingProxyType({"a": changed(Counted("a"), hits=3)})),
    (defaultdict[str, int], defaultdict(lambda: 7)),
    (datetime, Moment(2030, 1, 2, tzinfo=Seasons())),
    (deque[int], deque([1], maxlen=3)),
    (datetime, datetime(2030, 1, 2, tzinfo=Seasons())),
    (Counted, changed(Counted("a"), hits=3)),
    (list[Counted], [changed(Counted("a"), undeclared=1)]),
    (list[Twin], [Twin(1), changed(Twin(2), undeclared=1)]),
    (Tracked, changed(Tracked(), hits=3)),
    (Agenda, changed(Agenda(), _cursor=3)),
    (pydantic.HttpUrl, "https://example.com/a"),
]


@pytest.mark.parametrize(("kind", "value"), REFUSED, ids=range(len(REFUSED)))
async def test_a_value_that_would_change_is_refused(memory, kind, value):
    with pytest.raises(actors.PayloadError, match=r"'echo'.*'value'"):
        await memory.enqueue(echo(kind).bind(value))
    assert await memory.find() == []


@pytest.mark.parametrize(
    "value",
    [
        Patch(title="new"),
        Patch(note=None),
        Closed(title="new"),
        Renamed(userName="a"),
        Agenda(patches={1: (Patch(), Patch(note="n"))}),
        pydantic.RootModel[list[Patch]]([Patch(title="new")]),
    ],
)
async def test_a_model_s_unset_fields_stay_unset_and_keep_their_values(client, value):
    received = []
    returned = await run(client, echo(type(value), received).bind(value))
    for each in (received[0], returned):
        assert each.model_dump(exclude_unset=True) == value.model_dump(exclude_unset=True)
        assert each.model_dump() == value.model_dump()


@pytest.mark.parametrize("kind", [Login, pydantic.SecretStr, pydantic.SecretStr | None, Any])
async def test_a_secret_is_refused_with_the_reason(memory, kind):
    value = Login(token="teapot") if kind is Login else pydantic.SecretStr("teapot")
    with pytest.raises(actors.PayloadError, match="stored in the clear") as caught:
        await memory.enqueue(echo(kind).bind(value))
    assert "teapot" not in str(caught.value)


async def test_a_refusal_names_the_part_that_would_change(memory):
    value = [Counted("a"), changed(Counted("b"), hits=3)]
    with pytest.raises(actors.PayloadError, match=r"at \[1\]\.hits, is 3 but would be 0"):
        await memory.enqueue(echo(list[Counted]).bind(value))


def test_a_good_call_does_not_excuse_a_later_bad_one():
    task = echo(int)
    task.bind(1)
    for value in (True, 1.0, "1", None, 10**5000):
        with pytest.raises(actors.PayloadError):
            task.bind(value)


async def test_awkward_text_and_numbers_survive_each_database(client):
    value = {"\0\ud800": ["\0", "\udfff😀", 2**64, 1e-320, math.inf, "'; --", "%s $1 ?"]}
    assert await run(client, echo(Any).bind(value)) == value
    [info] = await client.find()
    assert (info.arguments, info.result) == ({"value": value}, value)


async def test_a_payload_may_reach_the_limit_but_not_pass_it(client):
    task = echo(str)
    large = "x" * (actors.MAX_PAYLOAD_BYTES - 20)
    intact = await run(client, task.bind(large)) == large
    assert intact
    with pytest.raises(actors.PayloadError, match="8,388,608"):
        await client.enqueue(task.bind(large + "x" * 20))


async def test_every_kind_of_parameter_and_no_reserved_name(memory):
    @actors.task
    async def shape(a: int, b: int = 2, /, *rest: date, self: str, **more: Decimal) -> str:
        return repr((a, b, rest, self, more))

    for args, kwargs in [
        ((1,), {"self": "s"}),
        ((1, 3, date.min), {"self": "s", "task": Decimal(1), "priority": Decimal(2)}),
        ((1,), {"self": "s", "a": Decimal(1), "more": Decimal(2)}),
    ]:
        assert await run(memory, shape.bind(*args, **kwargs)) == await shape(*args, **kwargs)


async def test_keywords_in_any_order_reach_their_own_parameters(memory):
    @actors.task
    async def digits(a: int, b: int = 0, c: int = 0) -> int:
        return 100 * a + 10 * b + c

    for _ in range(2):  # The second call of a shape takes a shorter path.
        assert await run(memory, digits.bind(c=3, a=1, b=2)) == 123
        assert await run(memory, digits.bind(1, c=3)) == 103
        assert await run(memory, digits.bind(1, 3)) == 130


async def test_changing_an_argument_after_bind_does_not_change_the_call(memory):
    numbers = [1]
    call = echo(list[int]).bind(numbers)
    numbers.append(2)
    assert await run(memory, call) == [1]


async def test_a_converter_adds_types_and_stays_strict():
    converter = cattrs.Converter()
    converter.register_unstructure_hook(Money, lambda money: f"{money.cents}c")
    converter.register_structure_hook(Money, lambda text, _: Money(int(text[:-1])))
    async with open_test_client(converter=converter) as client:
        [money] = await run(client, echo(list[Money]).bind([Money(5)]))
        assert money.cents == 5
        assert (await client.find())[0].arguments == {"value": ["5c"]}
        with pytest.raises(actors.PayloadError):
            await client.enqueue(echo(list[str]).bind("abc"))
    assert converter.structure("1", int) == 1, "the user's converter was changed"


@pytest.mark.parametrize(
    ("kind", "value"),
    [(int, "1"), (None, 1), (Any, object()), (str, "x" * 2**23), (Point, NamedPoint(1))],
    ids=["wrong type", "not none", "no json", "too large", "subclass"],
)
async def test_a_result_that_cannot_be_stored_is_not_retried(memory, kind, value):
    runs = []

    @actors.task(retry=actors.Retry(base=0))
    async def produce() -> kind:
        runs.append(1)
        return value

    with pytest.raises(actors.JobFailed, match=r"PayloadError.*result"):
        await run(memory, produce.bind())
    assert runs == [1]


async def test_a_handle_without_a_task_gives_plain_json(memory):
    task = echo(Point)
    await run(memory, task.bind(Point(1, 2.0)))
    [info] = await memory.find()
    assert await memory.job(info.id).result() == {"x": 1, "y": 2.0}
    assert await memory.job(info.id, task).result() == Point(1, 2.0)
    assert await run(memory, task.bind_json(info.arguments)) == Point(1, 2.0)
    with pytest.raises(actors.PayloadError, match="value"):
        task.bind_json({"value": {"x": "1"}})


def test_an_annotation_that_cannot_be_resolved_is_named():
    with pytest.raises(actors.ConfigError, match="Nowhere"):
        echo("Nowhere").bind(1)


async def test_objects_and_durations_are_exact_under_any_decimal_context():
    @actors.task
    async def echo(data: dict[str, object], wait: timedelta) -> tuple[object, timedelta]:
        return data, wait

    with decimal.localcontext(prec=3):
        value = {"a": [1]}, timedelta(seconds=86399, microseconds=1)
        assert await run_job(echo.bind(*value)) == value


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


async def test_a_converter_s_tagged_union_is_used():
    @actors.task
    async def echo(pet: Cat | Dog) -> Cat | Dog:
        return pet

    converter = cattrs.Converter()
    cattrs.strategies.configure_tagged_union(Cat | Dog, converter)
    async with open_test_client(converter=converter) as client, actors.open_worker(client, [echo]):
        assert await (await client.enqueue(echo.bind(Dog("rex")))).result() == Dog("rex")
