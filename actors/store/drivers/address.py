"""A database's URL, with what its text cannot say."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any, Self

from actors.model.errors import ConfigError

Password = Callable[[], str]
Keywords = Callable[[], Mapping[str, str]]


class Address(str):
    """It is the URL, so it passes through any code that hands one on, such as a set-up function."""

    schema: str | None
    """For a client that names none."""
    keywords: Keywords
    """Called for each new connection. These options of libpq win over those in the text."""

    def __new__(cls, url: str, schema: str | None, keywords: Keywords) -> Self:
        address = super().__new__(cls, url)
        address.schema, address.keywords = schema, keywords
        return address

    @classmethod
    def of(cls, url: str) -> "Address":
        return url if isinstance(url, Address) else cls(url, None, dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Address, (str(self), self.schema, self.keywords)


def with_password(url: str | os.PathLike[str], password: Password | None) -> str | os.PathLike[str]:
    if password is None:
        return url
    if not callable(password) or inspect.iscoroutinefunction(password):
        raise ConfigError(  # It may be the password itself, and so is not shown.
            "password is not valid: give a plain function that returns it, "
            "or put one that never changes in the URL or in PGPASSWORD"
        )
    if not isinstance(url, str):
        return url  # A file has none.
    given = Address.of(url)
    return Address(url, given.schema, lambda: {**given.keywords(), "password": password()})
