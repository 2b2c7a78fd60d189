"""Words for messages: plurals, and the name that was meant."""

from collections.abc import Iterable

_MOST_LISTED = 12


def plural(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def nearest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """A task that was given without its module comes first."""
    import difflib  # Late, since only a mistake needs it.

    names = sorted(known)
    near = [each for each in names if each.endswith(f".{name}")]
    return next(iter(near or difflib.get_close_matches(name, names, cutoff=likeness)), None)


def slip_for(name: str, known: Iterable[str]) -> str | None:
    """Stricter than `nearest`, for where a new name is as likely as a mistake."""
    names = set(known)
    return None if name in names else nearest(name, names, likeness=0.75)


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    if near := nearest(name, names):
        return f"; did you mean {near!r}?"
    return f"; known: {', '.join(map(repr, names))}" if 0 < len(names) <= _MOST_LISTED else ""
