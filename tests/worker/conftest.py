import contextlib

import pytest

from actors.client.client import Client, run_client
from actors.client.options import Options
from actors.store.clock import Clock
from actors.store.drivers.memory import MemoryDriver
from actors.store.store import open_store


@pytest.fixture
async def polling(autojump_clock):
    """A client on virtual time whose workers beat and poll, as they do on a real database."""
    with contextlib.closing(MemoryDriver(1.8e9, Clock())) as driver:
        async with (
            open_store(driver) as store,
            run_client(Client(store, Options())) as client,
        ):
            yield client
