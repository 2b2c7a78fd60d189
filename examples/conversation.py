"""One long-lived job for each chat: a unique key finds it, and each message is a signal to it.

    python examples/conversation.py

Every few turns it restarts with a summary, so its history stays short however long it lives.
"""

import tempfile
from pathlib import Path

import trio

import actors

TURNS_BEFORE_RESTART = 3


async def reply(summary: str, message: str) -> str:
    answer = f"you said {message!r}, after {summary or 'nothing'}"  # A model would be asked here.
    print(answer, flush=True)
    return answer


@actors.task
async def conversation(summary: str = "") -> str:
    job = actors.current_job()
    for turn in range(TURNS_BEFORE_RESTART):
        message = await job.receive("message", str)
        if message == "bye":
            return summary
        await job.step(f"reply-{turn}", reply, summary, message)
        summary = f"{summary} {message}".strip()[-200:]
    raise actors.Restart(conversation.bind(summary))


async def say(client: actors.Client, chat: str, message_id: str, text: str) -> actors.Job[str]:
    """Starts the chat's job if it has none. A message that is posted twice counts once."""
    while True:
        job = await client.enqueue(conversation.bind().options(unique_key=chat))
        is_sent = await job.signal("message", text, unique_key=message_id)
        if is_sent or not (await job.info()).state.finished:  # It may have ended just now.
            return job


async def main(path: Path) -> None:
    async with actors.open_client(path) as client, actors.open_worker(client, [conversation]):
        for number, text in enumerate(["one", "two", "three", "four", "bye"]):
            job = await say(client, "chat-7", f"message-{number}", text)
        print(f"job {job.id} ended, having heard: {await job.result()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, Path(folder) / "chats.db")
