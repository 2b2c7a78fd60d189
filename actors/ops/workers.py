"""Workers in words."""

import actors


def status(worker: actors.WorkerInfo) -> str:
    if not worker.alive:
        return "silent"
    return "draining" if worker.draining else "alive"
