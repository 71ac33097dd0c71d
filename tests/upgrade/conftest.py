"""The last release, which `cargo xtask test upgrade` has built."""

import os
from pathlib import Path

import pytest

from harness.server import Server


@pytest.fixture(autouse=True)
def _only_settings_that_the_release_knows(monkeypatch):
    monkeypatch.setattr(Server, "lingers", True)


@pytest.fixture(scope="session")
def release():
    assert "AENV_RELEASE" in os.environ, "there is no release: run `cargo xtask test upgrade`"
    return Path(os.environ["AENV_RELEASE"])


@pytest.fixture(scope="session")
def image(registry, layout):
    return registry.push(layout.image(layout.debian, config=["--config.env=FROM=image"]), "old:1")
