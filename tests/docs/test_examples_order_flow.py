"""The order workflow, through days of virtual time."""

import runpy

import pytest
import trio

import actors
from actors.testing import open_test_client
from tests.support.examples import EXAMPLES

HOUR, DAY = 3600, 24 * 3600
CHARGED, REFUNDED = "order 7: charged 2500 cents", "order 7: refunded 2500 cents"
LABELLED = "order 7: label printed"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLES / "order_flow.py"), run_name="order_flow")


@pytest.mark.parametrize(
    ("signals", "seconds", "result", "last_line"),
    [
        ([("approval", True)], HOUR + DAY, "parcel-7", LABELLED),
        ([("approval", False)], HOUR, "refunded", REFUNDED),
        ([("approval", True), ("withdrawal", None)], 2 * HOUR, "refunded", REFUNDED),
        ([], 3 * DAY, "refunded", REFUNDED),
    ],
    ids=["sent", "rejected", "withdrawn", "forgotten"],
)
async def test_an_order(example, autojump_clock, capsys, signals, seconds, result, last_line):
    order, print_label = example["order"], example["print_label"]
    async with open_test_client() as client, actors.open_worker(client, [order, print_label]):
        began = trio.current_time()
        job = await client.enqueue(order.bind(7, 2500))
        for name, value in signals:
            await trio.sleep(HOUR)
            assert await job.signal(name, value)
        assert await job.result() == result
        assert trio.current_time() - began == pytest.approx(seconds, abs=60)
    assert capsys.readouterr().out.splitlines() == [CHARGED, last_line]
