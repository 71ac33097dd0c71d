"""The last release, which `cargo xtask test upgrade` has built."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def release():
    assert "AENV_RELEASE" in os.environ, "there is no release: run `cargo xtask test upgrade`"
    return Path(os.environ["AENV_RELEASE"])


@pytest.fixture(scope="session")
def image(registry, layout):
    return registry.push(layout.image(layout.debian, config=["--config.env=FROM=image"]), "old:1")
