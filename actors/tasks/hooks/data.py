"""What all hooks need to know about stored JSON data."""

import json
from collections.abc import Callable
from types import NoneType
from typing import Any

from actors.model.validation import brief

Hook = Callable[..., Any]

PRIMITIVES = (bool, int, float, str, NoneType)
# Data that is stored with the name of its type is `{"$type": name, "value": data}`.
TAG = "$type"


def expect(value: Any, kind: Any, name: str = "") -> Any:
    if not isinstance(value, kind) or (type(value) is bool and kind is not bool):
        raise TypeError(f"expected {name or kind.__name__}, got {brief(value)}")
    return value


def as_json(data: Any) -> Any:
    """Data as it comes out of the store, where a tuple is a list."""
    return json.loads(json.dumps(data))


def is_tagged(data: Any) -> bool:
    return type(data) is dict and data.keys() == {TAG, "value"}
