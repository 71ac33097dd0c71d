"""The two back ends, as the tests see them from the side."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

import httpx
import pytest

from harness import host, wait_for
from harness.gate import Gate
from harness.unpooled import client

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not a secret"}


class Folder:
    def __init__(self, path):
        self.path = path
        self.settings = f'path = "{path}"'

    def sizes(self, folder):
        """Of the objects under `folder`, by their names in it."""
        return host.file_sizes(self.path / folder)

    def read(self, name):
        return (self.path / name).read_bytes()

    def write(self, name, data):
        (self.path / name).write_bytes(data)


class Bucket:
    """A prefix of a bucket in SeaweedFS. Servers reach it through `gate`, and tests by its filer."""

    def __init__(self, process, filer, gate):
        self.process, self.gate = process, gate
        self.filer = client(f"http://127.0.0.1:{filer}/buckets/snapshots/")
        self.settings = f"""
            backend = "oss"
            endpoint = "http://127.0.0.1:{gate.port}"
            bucket = "snapshots"
            prefix = "team"
            region = "test-1"
        """

    def sizes(self, folder):
        answer = self.filer.get(
            f"team/{folder}/?limit=100000", headers={"Accept": "application/json"}
        )
        found = {}
        for entry in (answer.json()["Entries"] or []) if answer.status_code != 404 else []:
            name = entry["FullPath"].rsplit("/", 1)[1]
            if entry["Mode"] >> 31:
                found |= {
                    f"{name}/{it}": size for it, size in self.sizes(f"{folder}/{name}").items()
                }
            else:
                found[name] = entry["FileSize"]
        return found

    def read(self, name):
        return self.filer.get(f"team/{name}").raise_for_status().content

    def write(self, name, data):
        self.filer.put(f"team/{name}", content=data).raise_for_status()

    @contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


# Far apart, since the suites that run beside this one have the next pids.
port_groups = count(os.getpid(), 499)


@contextmanager
def seaweedfs(folder):
    """Whatever is started meanwhile has its credentials, and no others."""
    if "AENV_WEED" not in os.environ:
        pytest.skip("there is no SeaweedFS: `weed` is not on PATH, and nor is micromamba")
    others = {name: it for name, it in os.environ.items() if not name.startswith("AWS_")}
    # It also takes each port plus 10,000, and makes sockets in /tmp that are named for those.
    first = 2000 + 4 * (next(port_groups) % 2000)
    master, volume, filer, s3 = range(first, first + 4)
    keys = dict(zip(["accessKey", "secretKey"], CREDENTIALS.values(), strict=True))
    identity = {"name": "tester", "credentials": [keys], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        Path(os.environ["AENV_WEED"]),
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-master.telemetry=false",
    ]
    command += [
        f"-master.port={master}",
        f"-volume.port={volume}",
        f"-filer.port={filer}",
        f"-s3.port={s3}",
    ]
    command += [
        "-s3",
        f"-s3.config={folder}/s3.json",
        "-s3.port.iceberg=0",
        "-volume.max=100",
        "-master.volumeSizeLimitMB=1024",
    ]
    command += [f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock"]
    with (folder / "log").open("w") as log, Gate(s3) as gate:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
        bucket = Bucket(process, filer, gate)

        def is_up():
            assert process.poll() is None, (folder / "log").read_text()
            try:
                httpx.get(f"http://127.0.0.1:{s3}/", trust_env=False)
                # This makes the bucket, and shows that there is a volume to write to.
                return bucket.filer.put("elsewhere", content=bytes(8 << 20)).is_success
            except httpx.TransportError:
                return False

        try:
            wait_for("SeaweedFS", is_up)
            with mock.patch.dict(os.environ, others | CREDENTIALS, clear=True):
                yield bucket
        finally:
            process.kill()
            process.wait()
    host.run("rm", "-r", folder)
