import pytest

import actors
from tests.support.proxy import Proxy


@pytest.fixture
def proxy(cluster):
    with Proxy(cluster.port) as running:
        yield running


@pytest.fixture
async def proxied(postgres_url, proxy):
    """A client that reaches PostgreSQL through `proxy`."""
    async with actors.open_client(proxy.url_for(postgres_url)) as opened:
        yield opened
