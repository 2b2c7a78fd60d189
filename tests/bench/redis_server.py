"""A throwaway Redis server on loopback, for peers. It writes nothing to disk."""

import contextlib
import socket
import subprocess

from tests.bench.probe import wait_until
from tests.support.postgres import HOST, free_port


@contextlib.contextmanager
def open_redis():
    port = free_port()
    command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", ""]

    def is_up():
        if server.poll() is not None:
            raise RuntimeError("redis-server did not start")
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(is_up)
            yield RedisDatabase(f"redis://{HOST}:{port}")
        finally:
            server.kill()


class RedisDatabase:
    def __init__(self, url):
        self.url = url

    def create(self, template):
        return self.url

    def drop(self, url):
        import redis  # here, so that the other rows run without it

        with redis.from_url(url) as connection:
            connection.flushall()
