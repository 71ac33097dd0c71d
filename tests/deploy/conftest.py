"""The release that `cargo xtask dist` has made."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def archive():
    assert "AENV_DIST" in os.environ, "there is no release: run `cargo xtask test deploy`"
    return next(Path(os.environ["AENV_DIST"]).glob("aenv-server-*.tar.gz"))
