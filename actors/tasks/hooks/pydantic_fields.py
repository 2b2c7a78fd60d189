"""pydantic's types for fields, such as `HttpUrl`, where they are used outside a model."""

import functools
import json
from datetime import datetime
from typing import Any

import cattrs

from actors.tasks import models
from actors.tasks.hooks.data import Hook


def field_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    if hasattr(kind, "get_secret_value"):
        raise TypeError(models.SECRETS_REFUSED)
    adapter = models.field_adapter(kind)
    if adapter.core_schema["type"] == "datetime":  # Such as AwareDatetime. Ours keeps the zone.
        return converter.get_unstructure_hook(datetime)
    return functools.partial(adapter.dump_python, mode="json", warnings="error")


def field_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    adapter = models.field_adapter(kind)
    if adapter.core_schema["type"] == "datetime":
        return lambda data, _: adapter.validate_python(converter.structure(data, datetime))
    return lambda data, _: adapter.validate_json(json.dumps(data), strict=True)
