"""When a process that may leak is replaced."""

import importlib.util
import re
from dataclasses import dataclass

from actors.model import validation
from actors.model.errors import ConfigError
from actors.model.validation import Checked, at_least_one, option, optional

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i)?)?b?", re.IGNORECASE)
# No Python process fits in less. A bare number below it is meant in another unit, as Celery's is.
_FEWEST_BARE_BYTES = 10**7


def _size(name: str, value: object) -> int:
    if not isinstance(value, str):
        return validation.integer(name, value, 1, validation.MAX_ID)
    if match := _SIZE.fullmatch(value.strip()):
        number, prefix, is_binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        size: int = round(float(number) * (1024 if is_binary else 1000) ** power)
        if size >= (1 if prefix else _FEWEST_BARE_BYTES):
            return size
    validation.refuse(name, value, "give a size with its unit, such as 500MB, 1.5GB or 2GiB")


@dataclass(frozen=True)
class Recycle(Checked):
    """A process is replaced once it has run `jobs` jobs, or its resident memory is past `memory`.

    `memory` is in bytes, or a text such as "500MB".
    """

    jobs: int | None = option(None, optional(at_least_one))
    memory: int | str | None = option(None, optional(_size))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory and not importlib.util.find_spec("psutil"):
            raise ConfigError(
                "a bound on memory needs psutil, which comes with the 'recycle' extra. "
                'In a clone of trio-actors, run: pip install ".[recycle]"'
            )

    @property
    def memory_bytes(self) -> int | None:
        assert not isinstance(self.memory, str)
        return self.memory
