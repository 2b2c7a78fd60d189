from contextlib import closing

import pytest

from tests.support.command import Shell


@pytest.fixture
def shell(tmp_path, sqlite_url):
    with closing(Shell(tmp_path, sqlite_url)) as opened:
        yield opened
