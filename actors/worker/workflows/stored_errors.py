"""A step's error as JSON, and back as an instance of the same class. Nothing is pickled.

No constructor is called, since one may take anything. What is not plain data is replaced by a
`_Lost`, so that a later run cannot quietly decide otherwise for want of it.
"""

import contextlib
import enum
import importlib
import json
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, cast

from actors.model import history
from actors.model.errors import ActorsError, PayloadError
from actors.tasks.codec import DEFAULT_CODEC

_MOST_BYTES = 2**20  # Of one text or value.
_DEEPEST = 4  # Of errors inside errors.

OnLoss = Callable[[ActorsError], BaseException]


def write(error: BaseException) -> str:
    return json.dumps(_describe(error, 0) | {"traceback": history.describe(error).traceback})


def read(text: str, on_loss: OnLoss) -> BaseException:
    """`on_loss` makes the error to raise where the handler uses something that was not kept."""
    reader = _Reader(on_loss)
    error = reader.error(data := json.loads(text))
    reader.is_done = True
    error.__cause__ = error.__cause__ or OnAnEarlierRun(f"\n{data['traceback']}")
    return error


class OnAnEarlierRun(Exception):
    """The cause of a stored error, which has its traceback as text."""


def _describe(error: BaseException, depth: int) -> dict[str, Any]:
    kind = type(error)
    data: dict[str, Any] = {
        "type": kind.__name__,
        "classes": [_path(each) for each in kind.__mro__ if issubclass(each, BaseException)],
        "message": _text_of(error, str),
        "attributes": {name: _keep(value, depth) for name, value in _attributes(error)},
    }
    if isinstance(error, BaseExceptionGroup):
        members = [_describe(each, depth) for each in error.exceptions]
        return data | {"group": error.message, "members": members}
    data["args"] = [_keep(each, depth, with_texts=True) for each in error.args]
    if error.__cause__ and depth < _DEEPEST:
        data["cause"] = _describe(error.__cause__, depth + 1)
    if kind.__module__.startswith("pydantic_core") and hasattr(kind, "from_exception_data"):
        problems: Any = error
        data["problems"] = problems.title, json.loads(problems.json(include_url=False))
    return data


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    for kind in type(error).__mro__:
        for name, member in vars(kind).items() if kind not in (BaseException, object) else ():
            is_slot = isinstance(member, types.MemberDescriptorType)
            if is_slot and (value := getattr(error, name, None)) is not None:
                yield name, value
    yield from vars(error).items()


def _keep(value: Any, depth: int, *, with_texts: bool = False) -> dict[str, Any]:
    if isinstance(value, BaseException) and depth < _DEEPEST:
        return {"error": _describe(value, depth + 1)}
    if isinstance(value, enum.Enum):
        return {"enum": _path(type(value)), "name": value.name}
    with contextlib.suppress(PayloadError):
        if len(text := DEFAULT_CODEC.write(value, Any, "it")[0]) <= _MOST_BYTES:
            return {"value": text}
    lost: dict[str, Any] = {}
    if with_texts:  # Those of an argument are part of the error's own.
        lost |= {"str": _text_of(value, str), "repr": _text_of(value, repr)}
    with contextlib.suppress(Exception):
        if isinstance(status := value.status_code, int):  # It is an HTTP library's response.
            lost["status_code"] = int(status)
    return {"lost": lost}


def _text_of(value: object, convert: Callable[[object], str]) -> str:
    try:
        return convert(value)[:_MOST_BYTES]
    except Exception:
        return f"<its {convert.__name__}() failed>"


def _path(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def _find_class(path: list[str], base: type) -> Any:
    """By way of its base, since one that was made in a function has no name to import it by."""
    if path[0] not in sys.modules:  # The step's function may be what imported it.
        with contextlib.suppress(ImportError):
            importlib.import_module(path[0])
    named: Any = sys.modules.get(path[0])
    for name in path[1].split("."):
        named = getattr(named, name, None)
    if isinstance(named, type) and issubclass(named, base):
        return named
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    alike = [kind for kind in kinds if _path(kind) == path and "_stands_in" not in vars(kind)]
    return alike[-1] if alike else None


class _Reader:
    def __init__(self, on_loss: OnLoss) -> None:
        self.is_done = False
        self._on_loss = on_loss

    def error(self, data: dict[str, Any]) -> BaseException:
        # If a deploy has removed its class, its nearest base stands in.
        kind = next(filter(None, (_find_class(x, BaseException) for x in data["classes"])))
        try:
            error = self._make(kind, data)
            if _text_of(error, str) != data["message"] or kind.__name__ != data["type"]:
                error = self._make(_with_text(kind, data["type"], data["message"]), data)
        except TypeError:
            self.is_done = True
            self.refuse(f"its class, {data['type']},")
        if "cause" in data:
            error.__cause__ = self.error(data["cause"])
        return error

    def _make(self, kind: Any, data: dict[str, Any]) -> BaseException:
        if "problems" in data:
            invalid = _make_validation_error(kind, *data["problems"])
            invalid.args = ()
            return invalid
        built_in = next(each for each in kind.__mro__ if each.__module__ == "builtins")
        if "members" in data:
            error: BaseException = BaseExceptionGroup.__new__(
                kind, data["group"], [*map(self.error, data["members"])]
            )
        else:
            try:
                error = cast(BaseException, built_in.__new__(kind))
            except TypeError:  # It is written in C.
                error = cast(BaseException, kind.__new__(kind))
            args = [self._value(each, f"an argument of {data['type']}") for each in data["args"]]
            vars(BaseException)["args"].__set__(error, tuple(args))
        for name, kept in data["attributes"].items():
            with contextlib.suppress(AttributeError, TypeError):  # It is read-only.
                object.__setattr__(error, name, self._value(kept, f"{data['type']}.{name}"))
        return error

    def _value(self, kept: dict[str, Any], what: str) -> Any:
        if "error" in kept:
            return self.error(kept["error"])
        if "value" in kept:
            return DEFAULT_CODEC.read_result(kept["value"], Any, what)
        if "enum" in kept and (kind := _find_class(kept["enum"], enum.Enum)):
            with contextlib.suppress(KeyError):
                return kind[kept["name"]]
        return _Lost(self, what, kept.get("lost", {}))

    def refuse(self, what: str) -> NoReturn:
        error = PayloadError(
            f"its error was stored, but {what} could not be; handle the error inside the step, "
            "and return what the workflow needs"
        )
        raise self._on_loss(error) if self.is_done else error


def _with_text(kind: type, name: str, message: str) -> type:
    members = {"__str__": lambda _: message, "__module__": kind.__module__, "_stands_in": True}
    return type(name, (kind,), members)


def _make_validation_error(kind: Any, title: str, problems: list[dict[str, Any]]) -> BaseException:
    """pydantic's class can be neither subclassed nor made empty."""
    custom = sys.modules["pydantic_core"].PydanticCustomError
    lines = []
    for each in problems:
        line = {"loc": tuple(each["loc"]), "input": each.get("input")}
        known = line | {"type": each["type"]} | ({"ctx": each["ctx"]} if "ctx" in each else {})
        try:
            kind.from_exception_data(title, [known])
        except Exception:
            known = line | {"type": custom(each["type"], each["msg"])}
        lines.append(known)
    error: BaseException = kind.from_exception_data(title, lines)
    return error


class _Lost:
    """Stands in for a value that was not kept."""

    def __init__(self, reader: _Reader, what: str, kept: dict[str, Any]) -> None:
        self._reader, self._what, self._kept = reader, what, kept

    def __repr__(self) -> str:
        return str(self._kept.get("repr", f"<{self._what}, which was not stored>"))

    def __str__(self) -> str:
        return str(self._kept["str"]) if "str" in self._kept else self._refuse()

    def __getattr__(self, name: str) -> Any:
        if name == "status_code" and name in self._kept:
            return self._kept[name]
        if name.startswith("_"):  # Libraries probe for these.
            raise AttributeError(name)
        self._reader.refuse(f"{self._what}.{name}")

    def _refuse(self, *_: object) -> NoReturn:
        self._reader.refuse(self._what)

    __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = __call__ = _refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __int__ = __float__ = __hash__ = _refuse
