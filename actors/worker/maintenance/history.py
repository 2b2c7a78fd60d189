"""Loops that store the history of attempts, and fold what has been appended to it."""

from functools import partial

import trio
from trio.lowlevel import enable_ki_protection

from actors.store.history import deaths, periods
from actors.store.history.recorder import Recorder
from actors.worker.maintenance.chores import Chores

_STORE_SECONDS = 1.0


@enable_ki_protection
async def store_history(chores: Chores, recorder: Recorder) -> None:
    # Each try is a flush of its own, so that a reader's flush does not wait out an outage.
    flush = partial(recorder.flush, partial(chores.call, write=True))
    while True:
        await recorder.wait_for_news()
        await trio.sleep(chores.rest(_STORE_SECONDS))
        await chores.patience.retry(flush)


@enable_ki_protection
async def fold_history(chores: Chores) -> None:
    while True:
        await trio.sleep(chores.rest(periods.FOLD_SECONDS))
        while await chores.read(periods.needs_folding) and await chores.write(periods.fold):
            pass
        if await chores.read(deaths.counts_need_folding):
            await chores.write(deaths.fold_counts)
