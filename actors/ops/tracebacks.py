"""Telling of an error in users' code on one line, for the commands and the load tests."""

import traceback

from actors.model.causes import library_paths


def sole(error: BaseException) -> BaseException:
    """What is inside the groups that users' own nurseries wrap round a single error."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def located(raised: BaseException) -> str:
    """An error in users' code on one line, with the last place in that code that it passed."""
    error = sole(raised)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(library_paths())]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"
