"""A registry, and images to put in it."""

import pytest
import registries
from layouts import Layout

from harness.cli import Aenv


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    with registries.serve(tmp_path_factory.mktemp("registry")) as served:
        yield served


@pytest.fixture(scope="session")
def layout(clients, tmp_path_factory):
    return Layout(tmp_path_factory.mktemp("images") / "layout", clients / "debian.tar")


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
