"""A link: how a client's methods reach its hub, which always runs on trio.

There is one for each calling style. The trio link just awaits. The asyncio link hands each call
to trio's thread and awaits a future. The blocking link hands it over and blocks, so that an
`async def` method runs to its end with no event loop at all.
"""

import contextlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import sniffio

from actors.client.links.hub import Hub
from actors.model.errors import ConfigError
from actors.store.drivers.callers.home import Home, OtherDatabase, read_place
from actors.store.drivers.callers.work import Work
from actors.store.sql.operation import Operation
from actors.store.transaction import Transaction

P = ParamSpec("P")
T = TypeVar("T")

_SPELLINGS = {
    "trio": (
        "under trio, write `async with actors.open_client(url) as client`, "
        "or in a handler `actors.current_job().client`, and await its methods"
    ),
    "asyncio": (
        "under asyncio, write `async with actors.aio.open_client(url) as client`, "
        "or in a handler `actors.aio.current_job().client`, and await its methods"
    ),
    None: (
        "with no event loop, write `client = actors.blocking.open_client(url)`, "
        "or in a handler `actors.blocking.current_job().client`"
    ),
}


def running_library() -> str | None:
    """Whose event loop the caller is on: "trio", "asyncio" or None."""
    if name := sniffio.thread_local.name:
        return name
    # sniffio knows asyncio only inside a task, and a callback blocks the loop just as well.
    asyncio = sys.modules.get("_asyncio")
    return "asyncio" if asyncio and asyncio._get_running_loop() else None


def wrong_style(complaint: str) -> ConfigError:
    return ConfigError(f"{complaint}; {_SPELLINGS.get(running_library(), _SPELLINGS[None])}")


def check_style(library: str) -> None:
    if running_library() != library:
        raise wrong_style(f"this client is for {library}")


class Link(ABC):
    location: str

    @property
    @abstractmethod
    def commits(self) -> int: ...

    @abstractmethod
    def run(self, function: Callable[[Hub], Awaitable[T]]) -> Awaitable[T]:
        """Await `function` on trio, with the caller's context variables and cancellation."""

    @abstractmethod
    def home(self) -> Home:
        """Raises unless the caller may use this link."""

    @abstractmethod
    async def join(self, connection: Any, work: Work[T], home: Home) -> T:
        """One try of `run_on`."""

    @abstractmethod
    async def checkpoint(self) -> None:
        """Let the caller's other tasks run."""

    @abstractmethod
    async def checkpoint_if_cancelled(self) -> None: ...

    async def run_on(self, connection: Any, work: Work[T]) -> T:
        """Run `work` in the transaction of a caller's own connection."""
        if not (home := self.home()).is_postgres:
            return await self.join(connection, work, home)
        if home.place:
            with contextlib.suppress(OtherDatabase):  # The server may only have restarted.
                return await self.join(connection, work, home)
        home.place = await self.read(read_place)
        return await self.join(connection, work, home)

    def read(
        self,
        operation: Callable[Concatenate[Transaction, P], Operation[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Awaitable[T]:
        return self.run(lambda hub: hub.store.read(operation, *args, **kwargs))

    def write(
        self,
        operation: Callable[Concatenate[Transaction, P], Operation[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Awaitable[T]:
        return self.run(lambda hub: hub.store.write(operation, *args, **kwargs))

    def write_joined(
        self,
        operation: Callable[..., Operation[list[T]]],
        items: Sequence[Any],
        size: int,
        *args: Any,
    ) -> Awaitable[list[T]]:
        return self.run(lambda hub: hub.store.write_joined(operation, items, size, *args))
