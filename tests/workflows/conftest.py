import pytest

from actors.testing import open_test_client


@pytest.fixture
async def virtual():
    """A client in memory, for a test that takes `autojump_clock`."""
    async with open_test_client() as client:
        yield client
