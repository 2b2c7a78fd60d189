"""Marks that leave part of a test's cases to `nox -s long`, while the rest run every time."""

import pytest


def long(*values):
    """One case of a `parametrize`."""
    return pytest.param(*values, marks=pytest.mark.long)


def seeds(count, *, quick):
    """`count` seeds, of which the first `quick` run every time."""
    return [*range(quick), *map(long, range(quick, count))]


def long_on(database, fixture="url"):
    """For a slow test whose subject is the same on both databases."""
    cases = [long(each) if each == database else each for each in ("sqlite", "postgres")]
    return pytest.mark.parametrize(fixture, cases, indirect=True)
