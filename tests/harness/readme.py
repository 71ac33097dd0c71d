"""Runs the snippets of a README as they are written."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx

from harness import PATIENCE, host, wait_for
from harness.clients import run


def snippets(readme):
    """The two commands of its first screen, and those for the SDK, the server and the client."""
    return re.findall(r"^```\w+\n(.*?)^```", readme.read_text(), re.MULTILINE | re.DOTALL)


@contextmanager
def as_newcomer(home):
    """Gives `home` what `cargo xtask setup` leaves there."""
    (cache := home / ".cache/aenv").mkdir(parents=True)
    (cache / "assets").symlink_to(os.environ["AENV_ASSETS"])
    (cache / "venv").symlink_to(sys.prefix)
    yield
    host.run("rm", "-r", cache)


def serve_use_and_stop(readme, newcomer, home):
    """`newcomer` has the variables of someone whose home is `home`."""
    _, sdk, serve, client = snippets(readme)
    (home / "target").mkdir()
    (home / "target/release").symlink_to(os.environ["AENV_BIN"])
    (home / "lib").mkdir()
    shell = ["bash", "-euo", "pipefail", "-c"]
    preamble = f'sudo() {{ "$@"; }}\ncd "{home}"\n'
    *use, stop = client.strip().splitlines()
    script = "\n".join([*use, '"$PYTHON" -c "$SDK"'])

    def is_healthy():
        assert server.poll() is None
        try:
            return httpx.get("http://127.0.0.1:8000/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    # Only the tests' own namespace sees this, so the default home is not the host's.
    host.run("mount", "--bind", home / "lib", "/var/lib")
    server = subprocess.Popen([*shell, preamble + serve], env=newcomer)
    try:
        wait_for("the server", is_healthy)
        output = run([*shell, preamble + script], newcomer | {"PYTHON": sys.executable, "SDK": sdk})
    finally:
        stopped = run([*shell, preamble + stop], newcomer)
        server.wait(PATIENCE)
        host.run("umount", "/var/lib")
        host.run("rm", "-r", home / "lib")
    assert (
        "GNU/Linux" in output and len(set(re.findall(r"^repo (\w+)$", output, re.MULTILINE))) == 16
    )
    assert "Stopped; sandboxes paused" in stopped
