"""The latency run that huey and flexiq share, since both are driven from threads."""

import time

from tests.bench.probe import LABEL, idle_load, latency_result, pauses, start_helper


def measure_latency(open_queue, url, samples, remote):
    """`open_queue(url, handler)` gives a function that enqueues and one that runs a worker."""
    waits = []
    enqueue, running = open_queue(url, lambda sent: waits.append(time.monotonic_ns() - sent))
    with running():
        if remote:
            start_helper(_send_from_afar, open_queue, url, samples).join()
        else:
            _send(enqueue, samples)
        while len(waits) < samples:
            time.sleep(0.01)
        return latency_result(waits, idle_load())


def _send(enqueue, samples):
    for pause in pauses(samples):
        time.sleep(pause)
        enqueue(time.monotonic_ns(), LABEL)


def _send_from_afar(open_queue, url, samples):
    _send(open_queue(url, None)[0], samples)
