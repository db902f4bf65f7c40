"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on the path."""

from __future__ import annotations

import json
import random
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from bench.system import Unavailable, files

BUCKET, KEY, SECRET = "data", "dummy-key-id", "dummy-secret-key"
# With these set, no client looks for credentials anywhere else.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def options(port: int) -> dict[str, Any]:
    """colsnap's storage options for the server, or for a proxy in front of it."""
    endpoint = f"http://127.0.0.1:{port}"
    return {"endpoint": endpoint, "access_key_id": KEY, "secret_access_key": SECRET}


def _client(endpoint: str) -> Any:
    import boto3
    from botocore.config import Config

    return boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        config=Config(retries={"total_max_attempts": 1}),
    )


def upload(folder: Path, endpoint: str) -> str:
    """Copies a folder into the bucket, and gives its address there."""
    client = _client(endpoint)
    for file in files(folder):
        with file.open("rb") as body:
            # SeaweedFS gzips all but pictures, and must then unzip megabytes to serve any range.
            key = str(file.relative_to(folder.parent))
            client.put_object(Bucket=BUCKET, Key=key, Body=body, ContentType="image/png")
    return f"s3://{BUCKET}/{folder.name}"


def _free_ports(count: int) -> list[int]:
    """Ports below the range that the kernel hands out, each free with the one 10,000 above it."""
    ports: list[int] = []
    with ExitStack() as held:
        while len(ports) < count:
            port = random.randrange(11_000, 20_000)
            try:
                for one in (port, port + 10_000):  # SeaweedFS puts gRPC there
                    held.enter_context(socket.create_server(("127.0.0.1", one)))
            except OSError:
                continue
            ports.append(port)
    return ports


@contextmanager
def server(folder: Path) -> Iterator[int]:
    """Runs a server with one empty bucket, and gives its port."""
    if not shutil.which("weed"):
        raise Unavailable("SeaweedFS's `weed` is not on the path")
    while True:
        with _started(folder) as port:
            if not _spins((folder / "log").read_text()):
                yield port
                return
        shutil.rmtree(folder)


def _spins(log: str) -> bool:
    """SeaweedFS 4.18 takes all cores for good if a part of it rejoins before it is seen to go."""
    return bool(re.search(r"\+ client (\S+)\n(?:(?!.*- client \1).*\n)*.*\+ client \1\n", log))


@contextmanager
def _started(folder: Path) -> Iterator[int]:
    from botocore.exceptions import BotoCoreError, ClientError

    folder.mkdir()
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "all", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = dict(zip(("master", "volume", "filer", "s3"), _free_ports(4), strict=True))
    command = [
        *["weed", "server", "-s3", "-dir=.", "-s3.config=s3.json", "-s3.port.iceberg=0"],
        *["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"],
        *["-master.volumeSizeLimitMB=1024", "-volume.max=40"],
        *["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"],
        *(f"-{name}.port={port}" for name, port in ports.items()),
    ]
    client = _client(options(ports["s3"])["endpoint"])
    with (
        open(folder / "log", "wb") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + 90
            while True:
                try:
                    if not client.list_buckets()["Buckets"]:
                        client.create_bucket(Bucket=BUCKET)
                    client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 100_000)
                    break
                except (BotoCoreError, ClientError):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError((folder / "log").read_text()[-2000:]) from None
                    time.sleep(0.2)
            yield ports["s3"]
        finally:
            process.kill()
