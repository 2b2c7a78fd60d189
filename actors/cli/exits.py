"""Exit codes, and the one place where an error becomes a message."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum

import click

import actors
from actors.cli import passwords
from actors.ops.tracebacks import sole


class Exit(IntEnum):
    OK = 0
    REFUSED = 1
    USAGE = 2
    DATABASE = 3
    NOT_FOUND = 4
    IN_DOUBT = 5
    FORCED = 6
    INTERRUPTED = 130


class Failure(click.ClickException):
    def __init__(self, message: str, code: int = Exit.USAGE) -> None:
        super().__init__(message)
        self.exit_code = code  # type: ignore[misc]


def code_for(error: actors.ActorsError) -> Exit:
    if isinstance(error, actors.StoreError):
        return Exit.IN_DOUBT if error.in_doubt else Exit.DATABASE
    if isinstance(error, actors.ConfigError | actors.PayloadError):
        return Exit.USAGE
    return Exit.NOT_FOUND if isinstance(error, actors.JobNotFound) else Exit.REFUSED


def safe(text: str) -> str:
    """One line for a terminal. A URL typed in the wrong place is quoted back without its secret."""
    return actors.printable(passwords.hide(text))


def safe_lines(text: str) -> list[str]:
    """Passwords are hidden before the text is split, since one may hold a line break."""
    return [actors.printable(line) for line in passwords.hide(text).split("\n")]


def note(text: str) -> None:
    """A remark for the person, kept out of the output that a script reads."""
    click.echo(safe(text), err=True)


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except BaseException as raised:
        error = sole(raised)
        if isinstance(error, KeyboardInterrupt):
            raise click.exceptions.Exit(Exit.INTERRUPTED) from None
        if isinstance(error, actors.ActorsError):
            raise Failure(safe(str(error)), code_for(error)) from None
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            with suppress(OSError):
                sys.stdout.close()  # Or Python tries again at exit, and complains.
            raise Failure(f"cannot write the output: {error.strerror}", Exit.REFUSED) from None
        if isinstance(error, click.ClickException):
            text = error.format_message()
            cleaned = "\n".join(safe_lines(text))
            raise error if cleaned == text else Failure(cleaned, error.exit_code) from None
        raise
