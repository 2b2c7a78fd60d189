"""Upload a directory to S3 as a tree: a job per directory, a child per file, a grandchild per part.

    pip install boto3 'moto[server]'
    python examples/multipart_upload.py DIR

That starts a throwaway S3 server on loopback. To see it resume, use a server that outlives it:

    moto_server -H 127.0.0.1 -p 5000 &
    python examples/multipart_upload.py DIR --port 5000           # kill -9 it, and run it again
    python examples/multipart_upload.py DIR --port 5000 --cancel  # or abort what it had begun

It talks only to 127.0.0.1, with dummy credentials.
"""

import argparse
import hashlib
import logging
import os
import sys
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import boto3  # type: ignore[import-untyped]
import trio
from botocore.config import Config  # type: ignore[import-untyped]
from botocore.exceptions import BotoCoreError  # type: ignore[import-untyped]

import actors

PART_SIZE = 5 * 1024 * 1024  # The least that S3 accepts for any part but the last.
RETRY = actors.Retry(attempts=5, never_on=(FileNotFoundError, PermissionError))


class Bucket:
    """boto3 blocks, so each request goes to a thread."""

    def __init__(self, port: int, name: str) -> None:
        self.name = name
        self.s3 = boto3.client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
            region_name="us-east-1",
            # Retrying is the job's business.
            config=Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy"),
        )

    async def request(self, operation: str, **parameters: Any) -> Any:
        call = partial(getattr(self.s3, operation), Bucket=self.name, **parameters)
        return await trio.to_thread.run_sync(call)

    async def open_uploads(self, key: str) -> list[str]:
        found = await self.request("list_multipart_uploads", Prefix=key)
        return [each["UploadId"] for each in found.get("Uploads", []) if each["Key"] == key]


@dataclass
class Upload:
    key: str
    id: str
    mark: str  # Stored with the object, to tell it from an older one of the same key.


@actors.task(name="upload_part", retry=RETRY, max_concurrent_per_key=4)
async def upload_part(upload: Upload, path: Path, number: int) -> str:
    async with await trio.open_file(path, "rb") as file:
        await file.seek((number - 1) * PART_SIZE)
        body = await file.read(PART_SIZE)
    bucket = actors.current_job().state(Bucket)
    reply = await bucket.request(
        "upload_part", Key=upload.key, UploadId=upload.id, PartNumber=number, Body=body
    )
    return str(reply["ETag"])


async def complete_upload(upload: Upload, parts: actors.Children[str]) -> int:
    bucket = actors.current_job().state(Bucket)
    # An earlier attempt may have completed the upload, and crashed before it could say so.
    if upload.id in await bucket.open_uploads(upload.key):
        tags = [{"PartNumber": n, "ETag": tag} for n, tag in enumerate(await parts.results(), 1)]
        await bucket.request(
            "complete_multipart_upload",
            Key=upload.key,
            UploadId=upload.id,
            MultipartUpload={"Parts": tags},
        )
    head = await bucket.request("head_object", Key=upload.key)
    if head["Metadata"].get("mark") != upload.mark:
        raise actors.GiveUp(f"someone else aborted or overwrote {upload.key}")
    return int(head["ContentLength"])


async def abort_uploads(key: str) -> None:
    bucket = actors.current_job().state(Bucket)
    for upload_id in await bucket.open_uploads(key):
        await bucket.request("abort_multipart_upload", Key=key, UploadId=upload_id)


async def abort_upload(upload: Upload) -> None:
    await abort_uploads(upload.key)


@actors.task(name="upload_file", retry=RETRY, finalize=complete_upload, abort=abort_upload)
async def upload_file(path: Path, key: str) -> Upload:
    job = actors.current_job()
    size = (await trio.Path(path).stat()).st_size
    await abort_uploads(key)  # An attempt that crashed just after the next request left one.
    mark = uuid.uuid4().hex
    # Last, and with no await after it: once this phase returns, `abort` answers for the upload.
    reply = await job.state(Bucket).request(
        "create_multipart_upload", Key=key, Metadata={"mark": mark}
    )
    upload = Upload(key, reply["UploadId"], mark)
    job.spawn_children(
        upload_part.bind(upload, path, number).options(key=key)
        for number, _ in enumerate(range(0, size or 1, PART_SIZE), 1)
    )
    return upload


async def add_sizes(_: None, children: actors.Children[int]) -> int:
    return sum(await children.results())


@actors.task(name="upload_directory", retry=RETRY, finalize=add_sizes)
def upload_directory(path: Path, prefix: str) -> None:
    job = actors.current_job()
    for entry in list(os.scandir(path)):
        if entry.is_dir(follow_symlinks=False):
            job.spawn_child(upload_directory.bind(Path(entry), f"{prefix}{entry.name}/"))
        elif entry.is_file(follow_symlinks=False):
            job.spawn_child(upload_file.bind(Path(entry), prefix + entry.name))


async def upload_tree(db: str, root: Path, bucket: Bucket, cancel: bool) -> None:
    await bucket.request("create_bucket")
    async with actors.open_client(db) as client:
        # While the root is unfinished its unique key leads back to it, which is all resuming takes.
        job = await client.enqueue(upload_directory.bind(root, "").options(unique_key=str(root)))
        print(f"{'resuming' if job.duplicate else 'starting'} job {job.id}", flush=True)
        if cancel:
            await job.cancel()
        tasks: list[actors.Task[..., Any, Any]] = [upload_directory, upload_file, upload_part]
        async with actors.open_worker(client, tasks, state=[bucket], concurrency=8, lease=2):
            try:
                print(f"uploaded {await job.result()} bytes to s3://{bucket.name}")
            except actors.JobCancelled:
                print("cancelled, and the uploads of all waiting files are aborted")


def main() -> None:
    parser = argparse.ArgumentParser(description="Upload a directory to S3 on loopback.")
    parser.add_argument("dir", type=Path, metavar="DIR")
    parser.add_argument("--port", type=int, help="of an S3 server that is already on 127.0.0.1")
    parser.add_argument("--db", default="uploads.db", help="with --port; default: %(default)s")
    parser.add_argument("--cancel", action="store_true", help="cancel the unfinished upload")
    options = parser.parse_args()
    if not options.dir.is_dir():
        parser.error(f"{actors.printable(str(options.dir))} is not a directory")
    root, port, db = options.dir.resolve(), options.port, options.db

    with ExitStack() as stack:
        if port is None:
            from moto.server import ThreadedMotoServer

            logging.getLogger("werkzeug").setLevel(logging.ERROR)
            server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
            server.start()
            stack.callback(server.stop)
            _, port = server.get_host_and_port()
            # This server forgets everything at exit, so its jobs must go with it.
            db = f"{stack.enter_context(tempfile.TemporaryDirectory())}/uploads.db"
        bucket = Bucket(port, f"tree-{hashlib.sha256(bytes(root)).hexdigest()[:12]}")
        try:
            trio.run(upload_tree, db, root, bucket, options.cancel)
        except (actors.ActorsError, BotoCoreError) as error:
            sys.exit(f"error: {actors.printable(str(error))}")
        except KeyboardInterrupt:
            sys.exit(130)


if __name__ == "__main__":
    main()
