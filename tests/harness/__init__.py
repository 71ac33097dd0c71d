"""What the end-to-end tests stand on: a server, its host and its guests."""

import time

MIB = 1 << 20

# Seconds. No test depends on speed, so this only has to end one that hangs.
PATIENCE = 1200


def wait_for(what, condition):
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + PATIENCE
    interval = 0.05
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # Asking too often would take the CPU from what is being waited for.
        time.sleep(interval := min(interval * 1.5, 2))
    return value


def settle(condition):
    """Gives the server's background clean-up time to make `condition` true."""
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
