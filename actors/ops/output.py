"""What a job has put out as it ran."""

import actors
from actors.store.search import tails


async def latest_lines(client: actors.Client, job_id: int, count: int) -> list[actors.LogLine]:
    last = await client._store.read(tails.last_line, job_id)
    return (await client.job(job_id).logs(after=max(0, last - count)))[-count:] if last else []


def log_line(line: actors.LogLine) -> str:
    at = line.at.astimezone().isoformat(" ", "milliseconds")
    # Later lines are indented, so that a job's text cannot pass for another record.
    text = "\n    ".join(map(actors.printable, line.text.split("\n")))
    return f"{at} {actors.printable(line.level):7} [attempt {line.attempt}] {text}"
