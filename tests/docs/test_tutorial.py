"""The tutorial's shop, with its commands typed in the order given."""

import shlex
import subprocess
import sys
from contextlib import closing

from tests.docs.test_docs import FENCE, ROOT
from tests.support.command import Shell, until

BLOCKS = FENCE.findall((ROOT / "docs/tutorial.md").read_text())


def test_the_commands_print_what_the_page_shows(tmp_path):
    *tasks, offers, workflow = [code for kind, code in BLOCKS if kind == "py"]
    typed = [x for kind, code in BLOCKS if kind == "console" for x in code.splitlines()]
    commands = iter(shlex.split(x, comments=True)[2:] for x in typed if x.startswith("$ actors"))
    with closing(Shell(tmp_path, str(tmp_path / "jobs.db"))) as shell:

        def says(text, code=0):
            """The next command prints this, at once or when the worker has caught up."""
            command = next(commands)
            if command[0] == "show":
                until(lambda: text in shell.run(*command).stdout)
            else:
                done = shell.run(*command, code=code)
                assert text in done.stdout + done.stderr

        (tmp_path / "shop.py").write_text("\n".join([*tasks, workflow]))
        (tmp_path / "offers.py").write_text(offers)
        says("Enqueued 1 job")
        says("pending  default  shop.send_mail")
        serve = next(commands)
        worker = shell.start(*serve)
        says("job 2 (shop.print_label) is dead: OSError: out of paper", code=1)
        says("Traceback")
        (tmp_path / "paper").touch()
        says("Replayed 1 job.")
        subprocess.run([sys.executable, "offers.py"], cwd=tmp_path, check=True, timeout=60)
        says("It is held by task 'shop.send_offer' (rate 30/m)")
        says("Now in force for task 'shop.send_offer': rate 5/s.")
        says("103")
        says("It waits for the signal 'approval'")
        worker.kill()
        worker = shell.start(*serve)
        says("Sent 'approval' to job 103.")
        says('"parcel-8, paid by payment-8"')
        assert "charging" not in worker.log
        assert next(commands, None) is None
