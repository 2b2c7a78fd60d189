"""examples/checksum_tree.py, against the real sha256sum."""

import os
import shutil
import signal
import subprocess

import pytest

import actors
from tests.conftest import missing
from tests.support.connections import connect, sql
from tests.support.examples import run, started, wait_for_jobs

ODD_NAMES = [b"a b", b"-", b"new\nline", b"back\\slash", b"cr\r", b"\xff\xfe", b"[red]\x1b", b"Z"]
COMPLETED = "SELECT count(*) FROM actors_jobs WHERE state = 'completed'"


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree" / "sub").mkdir(parents=True)
    for number in range(40):
        (tmp_path / "tree" / "sub" / f"{number}.txt").write_text(f"file {number}")
    return tmp_path / "tree"


def sha256sum(directory, cwd):
    if not shutil.which("sha256sum"):
        missing("sha256sum")
    pipeline = 'find "$0" -type f -print0 | LC_ALL=C sort -z | xargs -0r sha256sum'
    return subprocess.check_output(["sh", "-c", pipeline, directory], cwd=cwd)


def sparse(path, size):
    path.touch()
    os.truncate(path, size)


def test_prints_what_sha256sum_does(tree, tmp_path):
    for name in [*ODD_NAMES, "é☃".encode(), b"sub.txt"]:
        (tree / os.fsdecode(name)).write_bytes(name)
    (tree / "empty").touch()
    (tree / "link").symlink_to("empty")
    (tree / "loop").symlink_to(".")
    os.mkfifo(tree / "fifo")
    assert run("checksum_tree", "tree", cwd=tmp_path).stdout == sha256sum("tree", tmp_path)

    respelt = run("checksum_tree", f"{tree}/", cwd=tmp_path)
    assert respelt.stdout == sha256sum(f"{tree}/", tmp_path)
    assert respelt.stderr.startswith(b"0 files to hash")


def test_never_prints_a_stale_hash(tree, tmp_path):
    run("checksum_tree", "tree", cwd=tmp_path)
    changed = tree / "sub" / "1.txt"
    before = changed.stat()
    changed.write_text("FILE 1")  # The same size, and then the same mtime.
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    (tree / "sub" / "2.txt").unlink()
    again = run("checksum_tree", "tree", cwd=tmp_path)
    assert again.stdout == sha256sum("tree", tmp_path)
    assert again.stderr.startswith(b"1 files to hash, 38 already done")

    elsewhere = tmp_path / "elsewhere"
    (elsewhere / "tree" / "sub").mkdir(parents=True)
    (elsewhere / "tree" / "sub" / "3.txt").write_text("FILE 3")
    other = run("checksum_tree", "tree", "--db", tmp_path / "checksums.db", cwd=elsewhere)
    assert other.stdout == sha256sum("tree", elsewhere)


async def test_resumes_after_kill_without_redoing_files(tree, tmp_path):
    sparse(tree / "big", 300 << 20)
    async with actors.open_client(tmp_path / "checksums.db") as client:
        with started("checksum_tree", tree, cwd=tmp_path):
            await wait_for_jobs(client, 20, state="completed")
        done = await client.find(state="completed")
        assert run("checksum_tree", tree, cwd=tmp_path).stdout == sha256sum(tree, tmp_path)
        jobs = await client.find()
    assert [(job.state, job.attempts) for job in jobs] == [("completed", 1)] * 41
    assert all(job in jobs for job in done)


async def test_ctrl_c_hands_back_a_file_in_progress(tree, tmp_path):
    sparse(tree / "huge", 1 << 40)
    async with actors.open_client(tmp_path / "checksums.db") as client:
        with started("checksum_tree", tree, cwd=tmp_path) as process:
            await wait_for_jobs(client, 40, state="completed")
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        assert len(await client.find(state="pending")) == 1


@pytest.mark.long
async def test_a_leftover_job_cannot_credit_a_file_with_the_hash_of_another(tree, tmp_path):
    async with actors.open_client(tmp_path / "checksums.db") as client:
        await client.pause(task="hash_file")
        with started("checksum_tree", tree, cwd=tmp_path):
            await wait_for_jobs(client, 40, state="pending")
        await client.resume(task="hash_file")
    (tree / "sub").rename(tmp_path / "aside")  # This leaves the times of its files alone.
    (tree / "sub").mkdir()
    (tree / "sub" / "1.txt").write_text("an impostor")
    assert run("checksum_tree", tree, cwd=tmp_path).stdout == sha256sum(tree, tmp_path)
    shutil.rmtree(tree / "sub")
    (tmp_path / "aside").rename(tree / "sub")
    assert run("checksum_tree", tree, cwd=tmp_path).stdout == sha256sum(tree, tmp_path)


def test_leaves_out_its_own_database(tree):
    expected = sha256sum(".", tree)
    assert [run("checksum_tree", ".", cwd=tree).stdout for _ in range(2)] == [expected] * 2


def test_hashing_its_own_database_beside_a_reader_leaves_it_whole(tree):
    database = str(tree / "checksums.db")
    sparse(tree / "big", 100 << 20)
    run("checksum_tree", tree / "sub", cwd=tree)
    # The example skips its database by name. Under a second name it hashes all three files.
    with connect(database) as keeper:
        keeper.execute("SELECT * FROM actors_meta").fetchall()
        for end in ("", "-wal", "-shm"):
            os.link(database + end, tree / f"alias{end}")
        with started("checksum_tree", ".", cwd=tree) as process:
            while process.poll() is None and sql(database, COMPLETED) == [(40,)]:
                pass
            keeper.close()
            while process.poll() is None:
                assert sql(database, COMPLETED) >= [(40,)]
            lines = process.stdout.read().splitlines()
    assert (process.returncode, len(lines)) == (0, 44)
    assert set(sha256sum("./sub", tree).splitlines()) < set(lines)
    assert sql(database, "PRAGMA integrity_check") == [("ok",)]
    assert sql(database, COMPLETED) == [(40 + 44,)]


def test_names_the_cause_of_bad_input(tree, tmp_path):
    assert b"nowhere is not a dir" in run("checksum_tree", "nowhere", cwd=tmp_path, status=2).stderr
    (tmp_path / "notes").write_text("not a database\n" * 100)
    assert b"notes" in run("checksum_tree", tree, "--db", "notes", cwd=tmp_path, status=1).stderr
