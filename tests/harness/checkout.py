"""The checkout, and what cargo has built of it besides the binaries."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
DEPLOY = CHECKOUT / "bins/aenv-server/deploy"


def built(name):
    """A program of the dev profile, such as `xtask` or `examples/fork`."""
    return Path(os.environ["AENV_BIN"]).parent / "debug" / name
