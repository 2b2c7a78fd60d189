"""An asyncio loop that runs on trio. This is the one file that knows trio-asyncio's insides.

`import trio_asyncio` replaces asyncio's policy and a dozen of its functions for the whole
process, after which `asyncio.run` in any thread gets a loop on which executors fail. So we load
only its loop class, which patches nothing. Asyncio code finds that loop as it finds any other:
it is marked as the thread's running loop while its callbacks run. Python 3.14 requires that too.

A program may still import the whole package, before or after us. It then shares the loop class.
"""

import _asyncio
import asyncio
import functools
import importlib
import importlib.util
import sys
import types
import warnings
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

_MOST_CALLBACKS = 50


def _import_loop_class() -> Any:
    """An empty package stands in for the real one, whose `__init__` would patch asyncio."""
    with ExitStack() as cleanup:
        if "trio_asyncio" not in sys.modules:
            spec = importlib.util.find_spec("trio_asyncio")
            assert spec, "trio-asyncio is not installed"
            sys.modules["trio_asyncio"] = importlib.util.module_from_spec(spec)
            cleanup.callback(sys.modules.pop, "trio_asyncio")
        return importlib.import_module("trio_asyncio._async").TrioEventLoop


def _current_loop_variable() -> ContextVar[Any] | None:
    """Where trio-asyncio keeps a task's loop, if the program has imported the whole package."""
    return getattr(sys.modules.get("trio_asyncio._loop"), "current_loop", None)


def loop_of_caller() -> Any:
    """The loop of the `trio_asyncio.open_loop()` block that the calling task is in, or None."""
    variable = _current_loop_variable()
    return variable.get() if variable else None


def step(loop: Any, coroutine: Coroutine[Any, Any, Any], value: Any = None) -> Any:
    """Run a coroutine up to its next wait, with `loop` as the running loop."""
    # There is an outer loop where trio itself was started from asyncio code, as in a notebook.
    outer_loop = _asyncio._get_running_loop()
    outer_task = asyncio.current_task(outer_loop) if outer_loop else None
    if outer_task:
        _asyncio._leave_task(outer_task.get_loop(), outer_task)
    _asyncio._set_running_loop(loop)
    # The functions that trio-asyncio puts in asyncio's place look here instead.
    variable = _current_loop_variable()
    token = variable.set(loop) if variable else None
    try:
        return coroutine.send(value)
    finally:
        if variable and token:
            variable.reset(token)
        _asyncio._set_running_loop(outer_loop)
        if outer_task:
            _asyncio._enter_task(outer_task.get_loop(), outer_task)


@types.coroutine
def _in_steps(loop: Any, coroutine: Coroutine[Any, Any, None]) -> Generator[Any, Any, None]:
    """`await coroutine`, but by `step`, so that no other trio task sees `loop` as running."""
    reply = None
    try:
        while True:
            reply = yield step(loop, coroutine, reply)
    except StopIteration:
        return


def _as_running_loop(method: Callable[..., Coroutine[Any, Any, None]]) -> Any:
    # A KeyboardInterrupt inside the loop's own code would leave its futures unresolved for ever.
    # Protected, it is delivered to the main task instead.
    @functools.wraps(method)
    @enable_ki_protection
    async def run(loop: Any, *args: Any, **kwargs: Any) -> None:
        await _in_steps(loop, method(loop, *args, **kwargs))

    return run


_Loop = _import_loop_class()
# These are all the methods that run asyncio's callbacks.
for _name in ("_main_loop", "_main_loop_exit", "_io_task"):
    setattr(_Loop, _name, _as_running_loop(getattr(_Loop, _name)))
enable_ki_protection(_Loop.run_aio_coroutine)


@asynccontextmanager
async def open_loop() -> AsyncIterator[Any]:
    """A running loop. The caller shields the block, since closing takes a few turns."""
    loop = _Loop()
    async with trio.open_nursery() as main:
        try:
            async with trio.open_nursery() as helpers:
                await loop._main_loop_init(helpers)
                await main.start(loop._main_loop)
                with _fewer_turns(loop):
                    yield loop
                await loop.synchronize()
                await loop.run_aio_coroutine(_end_leftovers())
                helpers.cancel_scope.cancel()
        finally:
            await loop._main_loop_exit()
            loop.close()


async def _end_leftovers() -> None:
    """Cancel the tasks and generators that libraries left behind, as `asyncio.run` does."""
    leftovers = asyncio.all_tasks() - {asyncio.current_task()}
    for task in leftovers:
        task.cancel()
    await asyncio.gather(*leftovers, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_asyncgens()


@contextmanager
def _fewer_turns(loop: Any) -> Iterator[None]:
    """Run a chain of ready callbacks in one turn of trio's loop, not in one turn each.

    Every reply from a database is such a chain, and the turns cost more than the callbacks.
    """
    run_one = loop._main_loop_one

    async def run_ready(no_wait: bool = False) -> None:
        await run_one(no_wait)
        with suppress(trio.WouldBlock):
            for _ in range(_MOST_CALLBACKS):
                await run_one(no_wait=True)

    async def go_on() -> None:
        """A socket's reader would spend a further turn on waiting for its chain to run."""

    loop._main_loop_one, loop.synchronize = run_ready, go_on
    loop._check_callback = lambda callback, method: None  # asyncio checks only in debug mode.
    try:
        yield
    finally:
        del loop.synchronize  # Closing the loop needs the real one.


def behave_as_stock_loop(loop: Any) -> None:
    """Lift trio-asyncio's restrictions, for a loop that is to run code written for any other."""
    # It takes only executors of its own, and its default one shares trio's 40 threads.
    loop._default_executor = None
    for name in ("run_in_executor", "set_default_executor"):
        setattr(loop, name, types.MethodType(getattr(asyncio.BaseEventLoop, name), loop))
    # It refuses a delay below zero, which is what is left of a deadline that has just passed.
    loop.call_later = lambda delay, *args, **kwargs: loop.call_at(
        loop.time() + delay, *args, **kwargs
    )
    run_ready = loop._main_loop_one

    async def outlive_exits(no_wait: bool = False) -> None:
        """A task that raises one of these has it as its result too, for whoever awaits it."""
        try:
            await run_ready(no_wait)
        except (SystemExit, KeyboardInterrupt) as error:
            if isinstance(error, sys.modules["trio_asyncio._base"].TrioAsyncioExit):
                raise

    loop._main_loop_one = outlive_exits


@functools.cache
def import_trio_asyncio() -> types.ModuleType:
    """The whole package, for a program that opens loops of its own: `actors.trio_asyncio`."""
    with warnings.catch_warnings(), ExitStack() as cleanup:
        warnings.simplefilter("ignore", DeprecationWarning)
        if sys.version_info >= (3, 14):
            # It subclasses two classes that asyncio no longer has under these names.
            policy_base = asyncio.events._BaseDefaultEventLoopPolicy
            for module, name, stand_in in [
                (asyncio.events, "BaseDefaultEventLoopPolicy", policy_base),
                (asyncio, "AbstractChildWatcher", object),
            ]:
                setattr(module, name, stand_in)
                cleanup.callback(delattr, module, name)
        import trio_asyncio
        from trio_asyncio import _loop

    # Outside trio, new loops go on coming from the policy that the program had.
    _loop._FakedPolicy.policy = _loop._original_policy
    package: types.ModuleType = trio_asyncio
    return package
