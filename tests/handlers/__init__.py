"""Where a handler runs: on an asyncio loop, in a thread or in a child process."""
