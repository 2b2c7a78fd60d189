"""`actors worker` waits, as if ready, until the workers of an older release have left."""

import re
from contextlib import closing

import httpx

from tests.compat.test_older_processes import old_worker
from tests.support.command import Shell, until

WAITING = "waiting to upgrade"


def test_new_workers_pass_probes_while_they_wait_and_then_upgrade(tmp_path, sqlite_url):
    with (
        closing(Shell(tmp_path, sqlite_url)) as shell,
        old_worker("0.2.0", sqlite_url, tmp_path) as go_on,
    ):
        stopped = shell.start("worker", "shop")
        worker = shell.start("worker", "shop:serve", "--listen", "127.0.0.1:0")
        worker.expect(WAITING)
        [address] = re.findall(r"listening on (\S+)", worker.log)
        until(lambda: httpx.get(f"http://{address}/readyz", trust_env=False).status_code == 200)
        assert "Waiting" in shell.run("health").stdout
        stopped.expect(WAITING)
        assert stopped.stop() == 0

        assert go_on() == "stopped"
        worker.expect("is ready")
        assert shell.run("enqueue", "shop:greet", "--wait").stdout == '"hello"\n'
        assert worker.log.count(WAITING) == 1
        assert worker.stop() == 0
