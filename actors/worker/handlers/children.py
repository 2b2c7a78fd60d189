"""The children that a finalize function is given."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from actors.client import blocking
from actors.client.methods import Methods
from actors.client.results import result_of
from actors.model import history
from actors.model.records import ErrorInfo
from actors.model.states import State
from actors.store.jobs import find

T_co = TypeVar("T_co", covariant=True)

_PAGE = 1000


@dataclass(frozen=True)
class Child(Generic[T_co]):
    id: int
    state: State
    result: T_co | None
    error: ErrorInfo | None


class Children(Generic[T_co]):
    """A parent's children in the order they were spawned, read from the store in pages."""

    def __init__(self, client: Methods, parent_id: int, kind: Any) -> None:
        self._link = client._link
        self._codec = client._codec
        self._parent_id = parent_id
        self._kind = kind

    async def results(self) -> list[T_co]:
        """Raises `JobFailed` or `JobCancelled` for the first child that did not complete."""
        results: list[T_co] = []
        after = 0
        while after is not None:
            page, after = await self._page(after)
            results += [result_of(end, self._codec, self._kind) for end in page]
        return results

    def __aiter__(self) -> AsyncIterator[Child[T_co]]:
        return _Pages(self)

    async def _page(self, after: int) -> tuple[list[find.End], Any]:
        """The children after an id, and where the next page starts if there may be one."""
        page, has_more = await self._link.read(find.children, self._parent_id, after, _PAGE)
        return page, page[-1].id if has_more and page else None

    def _child(self, end: find.End) -> Child[T_co]:
        if end.state == State.COMPLETED:
            return Child(end.id, State.COMPLETED, result_of(end, self._codec, self._kind), None)
        return Child(end.id, State(end.state), None, history.cause_of_end(end.errors))


class BlockingChildren(Generic[T_co]):
    """A parent's children in the order they were spawned, for a `finalize` that is a plain def."""

    def __init__(self, children: Children[T_co]) -> None:
        self._async = children

    def results(self) -> list[T_co]:
        """Raises `JobFailed` or `JobCancelled` for the first child that did not complete."""
        return blocking.finish(self._async.results())

    def __iter__(self) -> Iterator[Child[T_co]]:
        pages = aiter(self._async)
        return iter(lambda: blocking._next(pages), None)


class _Pages(Generic[T_co]):
    """Not a generator, so that a loop may break out of it with nothing left to close."""

    def __init__(self, children: Children[T_co]) -> None:
        self._children = children
        self._page: list[find.End] = []
        self._after: int | None = 0

    def __aiter__(self) -> "_Pages[T_co]":
        return self

    async def __anext__(self) -> Child[T_co]:
        if not self._page and self._after is not None:
            self._page, self._after = await self._children._page(self._after)
            self._page.reverse()
        if not self._page:
            raise StopAsyncIteration
        return self._children._child(self._page.pop())
