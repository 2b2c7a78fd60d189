"""Using this package, which is written for trio, from a thread."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import actors
from actors.client import blocking

T = TypeVar("T")


def call(client: blocking.Client, function: Callable[[actors.Client], Awaitable[T]]) -> T:
    """Run the function in the client's own trio thread, on a trio client of the same store."""
    options = client._async._options
    run = client._link.run(lambda hub: function(actors.Client(hub.store, options, hub)))
    return blocking.finish(run)
