"""Reading a function's signature and annotations."""

import inspect
import sys
import typing
from collections.abc import Callable
from functools import partial
from typing import Any

from actors.model.errors import ConfigError

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # By default this evaluates the annotations, which may name a class defined further down.
    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature_of = inspect.signature


def annotations_of(function: Callable[..., Any], owner: str) -> dict[str, Any]:
    while isinstance(function, partial):
        function = function.func
    try:
        return typing.get_type_hints(function)
    except Exception as error:
        raise ConfigError(
            f"{owner}: its annotations cannot be resolved ({error}); "
            "define or import their types at the top of the module"
        ) from None
