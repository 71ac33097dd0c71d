"""A sandbox that a module's tests share.

The `server` fixture deletes every sandbox after its test, so a module uses either it or `sandbox`.
"""

import os

import pytest

from harness.guest import create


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
