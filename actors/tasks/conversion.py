"""Values to JSON text and back through cattrs, with proof that nothing changed on the way."""

import contextlib
import json
from typing import Any

import cattrs

from actors.model.errors import PayloadError
from actors.model.validation import MAX_NESTING, brief
from actors.tasks.comparison import MISSING, Change, find_change
from actors.tasks.converter import strict_converter
from actors.tasks.frameworks import advice_on_rows, is_lazy_text
from actors.tasks.hooks.untyped import has_marks, without_marks
from actors.tasks.models import SECRETS_REFUSED, is_secret
from actors.tasks.plain import check_size, with_marks_spaced


def _write_object(value: Any) -> str:
    """For what the converter has left as it was."""
    if is_lazy_text(value):
        return str(value)
    if is_secret(value):
        raise TypeError(SECRETS_REFUSED)
    advice = advice_on_rows(value) or (
        "has no JSON form; convert it, or else name its class in the annotation and "
        "register hooks for that on the client's converter"
    )
    raise TypeError(f"{value.__class__.__name__} {advice}")


_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_write_object).encode


class Conversion:
    def __init__(self, converter: cattrs.Converter | None, *, whole_floats: bool) -> None:
        self._converter = strict_converter(converter, whole_floats=whole_floats)

    def write(self, value: Any, kind: Any, what: str) -> tuple[str, Any]:
        text, data = self._write(value, kind, what)
        copy = self.read(data, kind, what)
        if change := find_change(value, copy):
            raise _changed(what, kind, change)
        return text, copy

    def write_untyped(self, value: Any, what: str) -> str:
        return self._write(value, Any, what)[0]

    def _write(self, value: Any, kind: Any, what: str) -> tuple[str, Any]:
        try:
            text = with_marks_spaced(_dump(self._converter.unstructure(value, kind)))
        except Exception as error:
            raise _unfit(what, "cannot be stored", kind, error) from None
        check_size(text, what)
        data = json.loads(text)
        if text.count("[") + text.count("{") > MAX_NESTING and _too_deep(data):
            raise PayloadError(f"{what} is nested more than {MAX_NESTING} deep")
        return text, data

    def read(self, data: Any, kind: Any, what: str) -> Any:
        try:
            return self._converter.structure(data, kind)
        except Exception as error:
            if has_marks(data):  # It was written with no type, as a signal is, and now has one.
                with contextlib.suppress(Exception):
                    self._converter.structure(data, Any)  # A bad date must not pass for text.
                    return self._converter.structure(without_marks(data), kind)
            raise _unfit(what, "cannot be read", kind, error) from None


def _label(kind: Any) -> str:
    if kind is Any:
        return "a value with no annotation"
    return kind.__name__ if isinstance(kind, type) else str(kind)


def _unfit(what: str, problem: str, kind: Any, error: Exception) -> PayloadError:
    if isinstance(error, RecursionError):
        return PayloadError(f"{what} is nested more than {MAX_NESTING} deep, or contains itself")
    if isinstance(error, cattrs.BaseValidationError):
        cause = "; ".join(cattrs.transform_error(error, format_exception=lambda e, _: repr(e))[:3])
    else:
        cause = str(error)
    return PayloadError(f"{what} {problem} as {_label(kind)}: {cause[:500]}")


def _changed(what: str, kind: Any, change: Change) -> PayloadError:
    path, sent, received = change
    place = f"{what}, at {path[:200].lstrip('.')}," if path else what
    if is_secret(sent):
        return PayloadError(f"{place} is refused: {SECRETS_REFUSED}")
    before, after = brief(sent), brief(received)
    if sent is MISSING or received is MISSING:
        advice = "declare it in an annotation, with its type"
    elif type(sent) is not type(received):
        before += f" ({type(sent).__name__})"
        after += f" ({type(received).__name__})"
        advice = "convert it, or annotate it with its own type"
    elif getattr(sent, "tzinfo", None):
        advice = "give its zone as a zoneinfo.ZoneInfo"
    elif kind is Any:
        advice = "annotate it with its type"
    else:
        advice = f"that is not stored for {_label(kind)}, so pass it as an argument of its own"
    return PayloadError(f"{place} is {before} but would be {after}; {advice}")


def _too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(MAX_NESTING + 1):
        nested = [each for each in level if isinstance(each, list | dict)]
        if not nested:
            return False
        level = [x for each in nested for x in (each.values() if type(each) is dict else each)]
    return True
