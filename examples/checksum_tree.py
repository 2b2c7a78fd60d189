"""Hash every regular file of a tree, one job per file, and print what sha256sum would.

    python examples/checksum_tree.py [DIR] [--db PATH]

DIR is Python's standard library by default. The output is that of

    find DIR -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum

Kill it halfway, even with -9, and run it again: it hashes only the files that were not done,
or that have changed since. Delete the database to start afresh.
"""

import argparse
import hashlib
import logging
import os
import signal
import sys
import sysconfig
from collections.abc import Callable, Iterator

import trio
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import actors

Complain = Callable[[bytes, object], None]


@actors.task(name="hash_file", retry=actors.Retry(attempts=1))
def hash_file(path: bytes) -> tuple[str, str]:
    """The version of the file that was read, and its digest. A plain `def` runs in a thread."""
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        version = version_of(path, os.fstat(file.fileno()))
        while chunk := file.read(1 << 20):
            digest.update(chunk)
            if file.tell() > 1 << 20:
                actors.current_job().check_cancelled()  # Or a big file would delay Ctrl-C.
    return version, digest.hexdigest()


async def hash_files(
    db: str, root: bytes, versions: dict[bytes, str], complain: Complain
) -> dict[bytes, str]:
    # A queue per tree, so that a run never picks up what a run on another tree left behind.
    real_root = os.path.realpath(root)
    queue = fingerprint(real_root)

    async with actors.open_client(db) as client:
        known = await earlier_results(client, queue)
        digests = {path: known[version] for path, version in versions.items() if version in known}
        todo = [path for path in versions if path not in digests]
        print(f"{len(todo)} files to hash, {len(digests)} already done", file=sys.stderr)

        # The unique key resolves a call to the job that a killed run left unfinished, if any.
        jobs = await client.enqueue_many(
            hash_file.bind(rebase(path, root, real_root)).options(
                queue=queue, unique_key=versions[path]
            )
            for path in todo
        )

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True)) as progress:
            bar = progress.add_task("Hashing", total=len(versions), completed=len(digests))

            async def collect(path: bytes, job: actors.Job[tuple[str, str]]) -> None:
                try:
                    _, digests[path] = await job.result()
                except (actors.JobFailed, actors.JobCancelled) as failure:
                    complain(path, failure.error)
                progress.advance(bar)

            # With a short lease, the jobs that a killed run was holding come back in a second.
            async with (
                actors.open_worker(
                    client, [hash_file], queues=[queue], concurrency=64, lease=1, grace=0
                ),
                actors.unwrapped_nursery() as nursery,
            ):
                for path, job in zip(todo, jobs, strict=True):
                    nursery.start_soon(collect, path, job)
    return digests


async def earlier_results(client: actors.Client, queue: str) -> dict[str, str]:
    """The digest of each file version that has been hashed before."""
    known: dict[str, str] = {}
    before = None
    while page := await client.find(state="completed", queue=queue, limit=1000, before=before):
        known.update(job.result for job in page)
        before = page[-1].id
    return known


def scan(root: bytes, complain: Complain) -> Iterator[tuple[bytes, str]]:
    """Each regular file, with its version. Links are not followed."""
    real_root = os.path.realpath(root)
    directories = [root]
    while directories:
        directory = directories.pop()
        try:
            entries = list(os.scandir(directory))
        except OSError as error:
            complain(directory, error.strerror)
            continue
        for entry in entries:
            try:
                if entry.is_dir(follow_symlinks=False):
                    directories.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    yield entry.path, version_of(rebase(entry.path, root, real_root), entry.stat())
            except OSError as error:
                complain(entry.path, error.strerror)


def rebase(path: bytes, root: bytes, real_root: bytes) -> bytes:
    """Jobs outlive this run, so their paths must not depend on its directory or on links."""
    return os.path.join(real_root, path.removeprefix(root).lstrip(b"/"))


def version_of(path: bytes, stat: os.stat_result) -> str:
    """Any write changes this: a program can set mtime back, but not ctime."""
    return fingerprint(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def without_database(versions: dict[bytes, str], db: str) -> dict[bytes, str]:
    """Our own files may lie in the tree, and they change while it is hashed."""
    own = os.path.realpath(os.fsencode(db))
    names = {os.path.basename(own) + end for end in (b"", b"-wal", b"-shm")}
    return {
        path: version
        for path, version in versions.items()
        if os.path.basename(path) not in names
        or os.path.realpath(os.path.dirname(path)) != os.path.dirname(own)
    }


def line(path: bytes, digest: str) -> bytes:
    """sha256sum escapes three characters, and marks such a line with a backslash."""
    name = path.replace(b"\\", b"\\\\").replace(b"\n", b"\\n").replace(b"\r", b"\\r")
    return b"%s%s  %s\n" % (b"\\" if name != path else b"", digest.encode(), name)


def main() -> int:
    parser = argparse.ArgumentParser(description="Print the SHA-256 of every file in a tree.")
    parser.add_argument("dir", nargs="?", default=sysconfig.get_path("stdlib"), metavar="DIR")
    parser.add_argument("--db", default="checksums.db", help="default: %(default)s")
    options = parser.parse_args()
    if not os.path.isdir(options.dir):
        parser.error(f"{actors.printable(options.dir)} is not a directory")

    failed = []

    def complain(path: bytes, reason: object) -> None:
        failed.append(path)
        print(actors.printable(f"{os.fsdecode(path)}: {reason}"), file=sys.stderr)

    logging.getLogger("actors").addHandler(logging.NullHandler())  # We report failures ourselves.
    root = os.fsencode(options.dir)
    try:
        versions = without_database(dict(scan(root, complain)), options.db)
        digests = trio.run(hash_files, options.db, root, versions, complain)
    except actors.ActorsError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. Run it again to carry on.", file=sys.stderr)
        return 130

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
    sys.stdout.buffer.writelines(line(path, digests[path]) for path in sorted(digests))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
