"""Telling arguments that newer code may know from those that are simply wrong."""

import enum
import traceback

_PYDANTIC_ERRORS = {"extra_forbidden", "enum", "literal_error", "union_tag_invalid"}
_CHOOSING_MODULES = enum.__name__, "actors.tasks.hooks.unions"


class UnknownName(LookupError):
    """The cause of the error for an argument that the function does not take."""


def names_something_unknown(error: BaseException | None) -> bool:
    """Whether reading met an unknown argument, field, or member of an enum, literal or union."""
    import cattrs  # Late, as in `codec.py`.

    if error is None:
        return False
    if isinstance(error, BaseExceptionGroup):
        return any(map(names_something_unknown, error.exceptions))
    if isinstance(error, UnknownName | cattrs.ForbiddenExtraKeysError):
        return True
    if type(error) is cattrs.errors.CattrsError:  # A literal's has no class of its own.
        return True
    if type(error).__module__.startswith("pydantic") and (
        details := getattr(error, "errors", None)
    ):
        return any(each["type"] in _PYDANTIC_ERRORS for each in details())
    raised_in = [x.f_globals.get("__name__") for x, _ in traceback.walk_tb(error.__traceback__)]
    if raised_in and raised_in[-1] in _CHOOSING_MODULES:
        return True
    return names_something_unknown(error.__cause__ or error.__context__)
