"""The installed service of the production lab, and the system around it."""

import os
import subprocess
from pathlib import Path

import pytest
from system import systemctl

from harness.endpoint import Endpoint


@pytest.fixture(scope="session")
def endpoint():
    assert os.environ.get("AENV_LAB") == "production", "run `cargo xtask test host`"
    endpoint = Endpoint(8000, os.environ["AENV_API_KEY"])
    os.environ.update(E2B_API_KEY=os.environ["AENV_API_KEY"])
    os.environ.update(E2B_API_URL=endpoint.url, E2B_SANDBOX_URL=endpoint.url)
    # The lab's one CPU is better spent on the tests' own guests.
    with Path("/proc/1/root/etc/aenv/aenv.toml").open("a") as settings:
        settings.write("[pool]\nmax_spares = 0\nstandby_vmms = 0\n")
    systemctl("restart", "aenv")
    return endpoint


@pytest.fixture
def service(endpoint):
    yield endpoint
    subprocess.run(["on-system", "journalctl", "--unit=aenv*", "--lines=40"], check=False)
    systemctl("start", "aenv")
    endpoint.api.post("/cleanup/sandboxes", json={"action": "kill", "all": True}).raise_for_status()
