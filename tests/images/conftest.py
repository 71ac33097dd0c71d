"""Images in the registry, and the command line."""

import pytest

from harness.cli import Aenv


@pytest.fixture(scope="session")
def debian(registry, layout):
    return registry.push(layout.debian, "debian:12")


@pytest.fixture(scope="session")
def busybox(registry, layout):
    return registry.push(layout.busybox, "busybox:1")


@pytest.fixture
def aenv(server, tmp_path):
    command = Aenv(server, tmp_path / "config")
    command.variables["DOCKER_CONFIG"] = str(tmp_path / "docker")
    return command
