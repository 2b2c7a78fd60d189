"""What we rely on of trio's private parts. A new release of trio must pass these."""

import os
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio
import trio.testing

import actors
from actors.store.drivers import trio_private


class Stop(BaseException):
    pass


def stop():
    raise Stop


async def test_the_innermost_scope_differs_only_while_one_is_open():
    task = trio.lowlevel.current_task()
    before = trio_private.innermost_scope(task)
    with trio.CancelScope():
        assert trio_private.innermost_scope(task) is not before
    assert trio_private.innermost_scope(task) is before


async def test_a_childs_scopes_lead_on_through_its_nursery():
    with trio.CancelScope() as outer:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            [child] = nursery.child_tasks
            assert list(trio_private.scopes_round(child))[:2] == [nursery.cancel_scope, outer]
            nursery.cancel_scope.cancel()
    assert trio.open_nursery().__aexit__.__qualname__ == trio_private.NURSERY_EXIT


async def test_any_thread_can_see_that_a_scope_has_fired():
    with trio.CancelScope() as scope:
        assert not await trio.to_thread.run_sync(trio_private.is_cancelled, scope)
        scope.deadline = trio.current_time()
        await trio.sleep_forever()
    assert await trio.to_thread.run_sync(trio_private.is_cancelled, scope)


def test_the_ends_of_a_channel_share_what_no_other_channel_has():
    ends = *trio.open_memory_channel(0), *trio.open_memory_channel(0)
    send, receive, other, _ = map(trio_private.shared_by_ends, ends)
    assert send is receive is not other


async def test_a_cancelled_scope_catches_a_new_cancelled():
    with trio.CancelScope() as scope:
        scope.cancel()
        raise trio_private.new_cancelled("because")
    assert scope.cancelled_caught


async def test_an_adopted_thread_calls_into_trio_and_its_wait_can_be_aborted_unless_shielded():
    seen = SimpleNamespace(task=None, scope=trio.CancelScope(shield=True), errors=[])
    token, is_waiting = trio.lowlevel.current_trio_token(), trio.Event()

    async def wait():
        seen.task = trio.lowlevel.current_task()
        is_waiting.set()
        with seen.scope:
            await trio.sleep_forever()

    def in_thread():
        trio_private.adopt_thread(cancels := [None], token)
        trio.from_thread.check_cancelled()
        with pytest.raises(Stop):
            trio.from_thread.run(wait)
        cancels[0] = stop
        with pytest.raises(Stop) as caught:
            trio.from_thread.check_cancelled()
        seen.errors.append(caught.type)

    (thread := threading.Thread(target=in_thread, daemon=True)).start()
    await is_waiting.wait()
    await trio.testing.wait_all_tasks_blocked()
    assert seen.task in trio_private.system_tasks()
    assert not trio_private.abort_wait(seen.task, stop)
    seen.scope.shield = False
    assert trio_private.abort_wait(seen.task, stop)
    await trio.to_thread.run_sync(thread.join, 30)
    assert seen.errors == [Stop]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_forked_child_can_run_trio_and_its_threads():
    await trio.to_thread.run_sync(int)  # This leaves an idle thread.
    if not (child := os.fork()):
        try:
            trio_private.forget_run()
            trio_private.forget_idle_threads()
            os._exit(trio.run(trio.to_thread.run_sync, int, "7"))
        finally:
            os._exit(1)
    _, status = await trio.to_thread.run_sync(os.waitpid, child, 0)
    assert os.waitstatus_to_exitcode(status) == 7


def test_no_other_file_uses_them():
    private = re.compile(r"\btrio(\.\w+)*\._[a-z]|_cancel_status|_abort_func\b|_attempt_abort")
    files = Path(actors.__file__).parent.rglob("*.py")
    assert [x.name for x in files if private.search(x.read_text())] == ["trio_private.py"]
