"""What the tests of a cluster have in common."""

from harness import PATIENCE, wait_for
from harness.guest import ask, connect, create, start_keeper


def create_on(node, *template, **options):
    """Gives it as a client of the first gateway has it."""
    return connect(create(*template, **options, **node.sdk_options))


def remembering(node, secret, **options):
    """A sandbox with a process that has `secret` in its memory alone."""
    sandbox = create_on(node, **options)
    start_keeper(sandbox)
    ask(sandbox, f"(secret := {secret!r})")
    return sandbox


def pause_for_good(gateway, sandbox):
    sandbox.pause()
    wait_for("its commit", lambda: gateway.detail(sandbox)["snapshotStage"] == "committed")


def states(gateway):
    return {node["nodeID"]: node["state"] for node in gateway.api.get("/nodes").json()}


def await_loss(gateway, node):
    wait_for("its lease to run out", lambda: states(gateway)[node.id] == "lost")


def assert_turned_away(node, cause):
    node.spawn()
    try:
        assert node.process.wait(PATIENCE) == 1
        assert cause in node.log.read_text() and not node.storage()
    finally:
        node.stop()


def listed(service):
    return {it["sandboxID"] for it in service.api.get("/v2/sandboxes").raise_for_status().json()}
