"""A sandbox that a module's tests share, and the clients that run as child processes.

The `server` fixture deletes every sandbox after its test, so a module uses either it or `sandbox`.
Children start in this process's namespaces, which have no route out.
"""

import os
import shutil
from pathlib import Path

import pytest

from harness.guest import create

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def sandbox(running_server):
    shared = create(envs={"FROM_CREATE": "created", "REPLACED": "created"})
    yield shared
    running_server[0].delete_all()


@pytest.fixture
def folder(sandbox, request):
    """An empty folder in the shared sandbox."""
    path = f"/home/user/{request.node.originalname}-{os.urandom(4).hex()}"
    assert sandbox.files.make_dir(path)
    return path


@pytest.fixture(scope="session")
def clients():
    folder = Path(os.environ.get("AENV_CLIENTS", "/nonexistent"))
    assert (folder / "old-python").is_dir(), "no AENV_CLIENTS: run `cargo xtask test sdk`"
    return folder


@pytest.fixture(scope="session")
def node(clients):
    if not (clients / "node").exists():
        pytest.skip("set-up found no Node 22, and no micromamba to install it with")
    return clients / "node"


@pytest.fixture(scope="session")
def typescript(clients, tmp_path_factory):
    """A copy of the TypeScript tests, from where Node finds the packages in the cache."""
    copy = tmp_path_factory.mktemp("typescript")
    no_packages = shutil.ignore_patterns("node_modules")
    shutil.copytree(HERE / "typescript", copy, ignore=no_packages, dirs_exist_ok=True)
    (copy / "node_modules").symlink_to(clients / "node_modules")
    return copy


@pytest.fixture
def bare_environment(tmp_path):
    """All that a child gets besides E2B's variables: no login, no proxy, no check for updates."""
    return {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "NO_UPDATE_NOTIFIER": "1"}
