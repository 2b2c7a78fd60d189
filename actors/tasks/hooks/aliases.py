"""An alias from a `type` statement is stored as the type that it stands for."""

import functools
from typing import Any

import cattrs

from actors.tasks.annotations import unaliased
from actors.tasks.hooks.data import Hook


def alias_writer(kind: Any, converter: cattrs.Converter) -> Hook:
    return functools.partial(converter.unstructure, unstructure_as=unaliased(kind))


def alias_reader(kind: Any, converter: cattrs.Converter) -> Hook:
    aliased = unaliased(kind)
    return lambda data, _: converter.structure(data, aliased)
