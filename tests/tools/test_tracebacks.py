"""Telling the user's code from this package's, wherever the package lies."""

import pytest

import actors
from actors.ops.tracebacks import located


def test_an_error_is_located_at_the_users_line_and_not_at_ours():
    with pytest.raises(actors.ConfigError) as caught:
        actors.Retry(attempts=-1)
    assert located(caught.value).endswith(f"({__file__}, line {caught.tb.tb_lineno})")
