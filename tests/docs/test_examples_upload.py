"""examples/multipart_upload.py, against moto's S3 server on loopback."""

import logging
import random

import boto3
import pytest
from botocore.config import Config
from moto.server import ThreadedMotoServer

import actors
from tests.support.examples import run, started, wait_for_jobs


@pytest.fixture(scope="module")
def port():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def s3(port):
    return boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        region_name="us-east-1",
        config=Config(proxies={}, defaults_mode="legacy"),
    )


@pytest.fixture
def files(tmp_path):
    contents = {f"a/b/{n}.txt": b"x" * n for n in range(8)}
    contents |= {"big": random.Random(0).randbytes(11 << 20), "a/é +&.txt": b"odd"}
    for key, content in contents.items():
        path = tmp_path / "tree" / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    (tmp_path / "tree" / "hollow").mkdir()
    return contents


def buckets(s3):
    return {each["Name"] for each in s3.list_buckets()["Buckets"]}


def open_uploads(s3, bucket):
    return s3.list_multipart_uploads(Bucket=bucket).get("Uploads", [])


@pytest.mark.long
def test_runs_with_a_server_of_its_own(files, tmp_path):
    size = sum(map(len, files.values()))
    assert f"uploaded {size} bytes" in run("multipart_upload", "tree", cwd=tmp_path).stdout.decode()


async def test_resumes_after_kill(files, port, s3, tmp_path):
    async with actors.open_client(tmp_path / "uploads.db") as client:
        await client.pause(task="upload_part", key="big")  # The first run cannot finish.
        with started("multipart_upload", "tree", "--port", port, cwd=tmp_path):
            await wait_for_jobs(client, 3, task="upload_part", state="completed")
        await client.resume(task="upload_part", key="big")
        output = run("multipart_upload", "tree", "--port", port, cwd=tmp_path).stdout.decode()
        assert len(await client.find(task="upload_part")) == len(files) + 2

    assert output.startswith("resuming job 1")
    bucket = output.split("s3://")[1].strip()
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket=bucket)["Contents"]]
    assert {key: s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys} == files
    assert open_uploads(s3, bucket) == []


@pytest.mark.long
async def test_cancelling_the_root_aborts_every_upload(files, port, s3, tmp_path):
    earlier = buckets(s3)
    async with actors.open_client(tmp_path / "uploads.db") as client:
        await client.pause(task="upload_part")
        with started("multipart_upload", "tree", "--port", port, cwd=tmp_path):
            await wait_for_jobs(client, len(files), task="upload_file", state="waiting")
        [bucket] = buckets(s3) - earlier
        assert len(open_uploads(s3, bucket)) == len(files)

        done = run("multipart_upload", "tree", "--port", port, "--cancel", cwd=tmp_path)
        assert b"cancelled" in done.stdout
        assert {job.state for job in await client.find(task="upload_file")} == {"cancelled"}
    assert open_uploads(s3, bucket) == []
    assert s3.list_objects_v2(Bucket=bucket)["KeyCount"] == 0
