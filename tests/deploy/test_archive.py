"""The archive serves wherever it is unpacked, and its script installs it under systemd."""

import os
import subprocess
import sys

import pytest

from harness import PATIENCE, host
from harness.checkout import built
from harness.endpoint import Endpoint
from harness.service import new_key


def test_the_archive_alone_gives_a_server_that_forks(archive, tmp_path, bare_environment):
    subprocess.run(["sha256sum", "--check", "SHA256SUMS"], cwd=archive.parent, check=True)
    host.run("tar", "-xf", archive, "-C", tmp_path, "--strip-components=1")
    program, port, key = tmp_path / "bin/aenv-server", host.free_port(), new_key()
    variables = bare_environment | {"AENV_API_KEY": key, "AENV_HOME": tmp_path / "home"}
    command = [program, "serve", f"--listen=127.0.0.1:{port}"]
    with subprocess.Popen(command, env=variables, cwd="/") as process:
        try:
            (server := Endpoint(port, key)).await_health(lambda: process.poll() is None)
            server.fork_with_a_secret()
        finally:
            subprocess.run([program, "stop"], env=variables, check=True, timeout=PATIENCE)
    host.run("rm", "-r", tmp_path)


@pytest.mark.timeout(3600)
def test_the_install_script_in_the_lab(archive):
    if "AENV_FIRECRACKER" not in os.environ:
        pytest.skip("there is no Firecracker in AENV_FIRECRACKER, on PATH or in the assets")
    inner = ["-m", "pytest", "-vs", "-p", "no:cacheprovider", "tests/deploy/under_systemd.py"]
    subprocess.run([built("xtask"), "lab", "--no-setup", "--", sys.executable, *inner], check=True)
