"""pydantic models as JSON data.

A model is stored as pydantic dumps it. That leaves out which fields were never set, and the zone
of a time, so a model that has either gets notes on them under one more key:

    {"title": null, "at": "2030-03-01T09:00:00+01:00",
     "$notes": {"unset": ["title"], "parts": {"at": {"zone": "Europe/Madrid", "fold": 0}}}}

pydantic is never imported here: a program that has a model has imported it already.
"""

import contextlib
import copy
import functools
import json
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from typing import Any, get_args, get_origin
from zoneinfo import ZoneInfo

from actors.tasks.comparison import fields_of, find_change, is_model

_NOTES = "$notes"
_ROOT = "$root"
# JSON gives an int in a float's field back as a float, and a tuple in a Sequence's as a list.
_STAND_INS: dict[str, tuple[type, type]] = {"int": (int, float), "tuple": (tuple, Sequence)}
_PRIMITIVES = frozenset({str, int, float, bool, type(None)})

SECRETS_REFUSED = (
    "secrets would be stored in the clear; pass the secret's name, and look it up in the task"
)


def is_model_class(kind: Any) -> bool:
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and pydantic.BaseModel in getattr(kind, "__mro__", ())


def is_field_class(kind: Any) -> bool:
    """Whether this is one of pydantic's types for fields, such as `HttpUrl`."""
    return (
        isinstance(kind, type)
        and any(each.__module__.startswith(("pydantic.", "pydantic_")) for each in kind.__mro__)
        and not is_model_class(kind)
    )


def is_secret(value: Any) -> bool:
    return hasattr(type(value), "get_secret_value")


def field_adapter(kind: type) -> Any:
    return sys.modules["pydantic"].TypeAdapter(kind)


def write_model(model: Any) -> Any:
    """The first form that gives this model back. Failing that, one whose fault can be named."""
    notes = _notes_on(model)
    if not _has_aliases(model.__class__):
        return _with_notes(_dump(model), notes)
    readable = []
    for exact in (True, False):
        for data in _forms(model, notes):
            with contextlib.suppress(ValueError, LookupError):
                if find_change(model, read_model(data, type(model)), exact=exact) is None:
                    return data
                readable.append(data)
    return readable[-1] if readable else _dump(model)


def read_model(data: Any, kind: Any) -> Any:
    if not (isinstance(data, dict) and _NOTES in data):
        return _validate(data, kind, by_name=False)
    data = dict(data)
    notes = data.pop(_NOTES)
    return _restore(_validate(data.get(_ROOT, data), kind, notes.get("by_name", False)), notes)


@functools.lru_cache(maxsize=1024)
def _has_aliases(kind: Any) -> bool:
    """Whether it, or a model inside it, may have a field with an alias."""
    return "_alias'" in repr(kind.__pydantic_core_schema__)


def _forms(model: Any, notes: dict[str, Any]) -> Iterator[Any]:
    yield _with_notes(_dump(model), notes)
    # A field may be written under one alias and read under another. Its name serves for both.
    yield _with_notes(_dump(model, by_name=True), notes | {"by_name": True})


def _with_notes(data: Any, notes: dict[str, Any]) -> Any:
    if not notes:
        return data
    return (data if isinstance(data, dict) else {_ROOT: data}) | {_NOTES: notes}


def _dump(model: Any, by_name: bool = False, exclude_unset: bool = False) -> Any:
    return model.model_dump(
        mode="json", by_alias=not by_name, round_trip=True, exclude_unset=exclude_unset
    )


def _validate(data: Any, kind: Any, by_name: bool) -> Any:
    text = json.dumps(data)
    options = {"by_name": True, "by_alias": False} if by_name else {}
    try:
        return kind.model_validate_json(text, strict=True, **options)
    except ValueError:
        # After a "before" validator, strict mode refuses even a date that pydantic wrote itself.
        model = kind.model_validate_json(text, **options)
        if data in (_dump(model, by_name), _dump(model, by_name, exclude_unset=True)):
            return model
        raise


def _notes_on(value: Any) -> dict[str, Any]:
    """What pydantic's dump leaves out of this value and its parts."""
    if isinstance(value, datetime | time):
        zone = value.tzinfo.key if isinstance(value.tzinfo, ZoneInfo) else None
        return {"zone": zone, "fold": value.fold} if zone or value.fold else {}
    notes = _notes_on_fields(value) if is_model(value) else {}
    parts = {
        str(key): found
        for key, part in _parts(value)
        if type(part) not in _PRIMITIVES and (found := _notes_on(part))
    }
    return notes | {"parts": parts} if parts else notes


def _notes_on_fields(model: Any) -> dict[str, Any]:
    names, stand_ins = _declared(model.__class__)
    notes: dict[str, Any] = {}
    if unset := names - model.model_fields_set:
        notes["unset"] = sorted(unset)
    for name, label in stand_ins:
        if type(vars(model).get(name)) is _STAND_INS[label][0]:
            notes.setdefault("classes", {})[name] = label
    return notes


@functools.lru_cache(maxsize=1024)
def _declared(kind: Any) -> tuple[set[str], list[tuple[str, str]]]:
    """The names of a model's fields, and the stand-ins that each admits."""
    fields = kind.model_fields
    return set(fields), [
        (name, label)
        for name, field in fields.items()
        for label, (_, declared) in _STAND_INS.items()
        if any(
            (get_origin(x) or x) is declared
            for x in (field.annotation, *get_args(field.annotation))
        )
    ]


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if is_model(value):  # Its private attributes are not stored.
        return [*vars(value).items(), *(value.__pydantic_extra__ or {}).items()]
    return (fields_of(value) or {}).items()


def _restore(value: Any, notes: dict[str, Any]) -> Any:
    """The value with its notes applied. Notes on a field that has since been removed are unused."""
    if isinstance(value, datetime | time):
        zone = ZoneInfo(notes["zone"]) if notes.get("zone") else value.tzinfo
        return value.replace(tzinfo=zone, fold=notes.get("fold", 0))
    noted = notes.get("parts", {})
    parts = _parts(value) if noted else ()
    restored = {key: _restore(part, noted[str(key)]) for key, part in parts if str(key) in noted}
    if isinstance(value, tuple):
        items = [restored.get(index, part) for index, part in enumerate(value)]
        return getattr(value, "_make", tuple)(items)
    value = copy.copy(value)  # A validator may have given an object that others share.
    for key, part in restored.items():
        if isinstance(value, list | deque | dict):
            value[key] = part
        elif is_model(value) and key in (value.__pydantic_extra__ or ()):
            value.__pydantic_extra__[key] = part
        else:
            object.__setattr__(value, key, part)  # Past validators, and even if it is frozen.
    if is_model(value):
        _restore_fields(value, notes)
    return value


def _restore_fields(model: Any, notes: dict[str, Any]) -> None:
    values, fields = vars(model), type(model).model_fields
    for name, label in notes.get("classes", {}).items():
        if isinstance(values.get(name), float | list):
            values[name] = _STAND_INS[label][0](values[name])
    for name in fields.keys() & notes.get("unset", ()):
        model.model_fields_set.discard(name)
        # pydantic takes a default as it is written, whereas the stored copy has been validated.
        field = fields[name]
        validated = field.validate_default or model.model_config.get("validate_default")
        if (
            not validated
            and field.default == values[name]
            and find_change(field.default, values[name], exact=True)
        ):
            values[name] = copy.deepcopy(field.default)
