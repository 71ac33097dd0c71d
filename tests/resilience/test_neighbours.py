"""One guest does its worst, and the others go on."""

import pytest

from harness import MIB, wait_for
from harness.guest import checksum, connect, create, fork, sh, write_random

# Each says so on the console once it is under way.
ABUSES = {
    "spins": "for n in 1 2 3 4; do (while :; do :; done) & done; echo begun >/dev/console",
    "floods its console": "yes begun >/dev/console",
    "fills its disk": """
        fallocate -l $(( $(df --output=avail -B1 / | tail -1) - (64 << 20) )) /most
        while :; do cat /dev/zero >/rest; sync; echo begun >/dev/console; done""",
    "hangs envd": """
        until [ -e /go ]; do sleep 0.1; done
        cd /sys/fs/cgroup; mkdir frozen; echo 1 >frozen/cgroup.procs; echo 1 >frozen/cgroup.freeze
        until grep -q 'frozen 1' frozen/cgroup.events; do sleep 0.1; done
        echo begun >/dev/console""",
}


@pytest.mark.parametrize("abuse", ABUSES)
def test_a_guest_that_misbehaves_harms_no_neighbour_and_can_be_killed(server, abuse):
    bad = create()
    ((_, slot),) = server.vmms().items()
    neighbour, console = create(), slot / "console.log"
    bad.commands.run(ABUSES[abuse], background=True, timeout=0, user="root").disconnect()
    sh(bad, "(sleep 0.2; touch /go) >/dev/null 2>&1 &", user="root")
    wait_for("it to begin", lambda: b"begun" in console.read_bytes())

    written = write_random(neighbour, "file", 4)
    neighbour.pause()
    assert checksum(fork(connect(neighbour), 1)[0], "file") == written
    assert server.is_healthy() and len(server.api.get("/v2/sandboxes").json()) == 3
    assert console.stat().st_blocks * 512 < 8 * MIB

    assert bad.kill()
    assert server.ending(bad)["endReason"] == "killed"
    wait_for("its slot to go", lambda: not slot.exists())


def test_a_parents_token_is_useless_in_its_child(server):
    parent = create(network={"allow_public_traffic": False})
    (child,) = fork(parent, 1)

    def status(sandbox, holder):
        token = server.detail(holder)["envdAccessToken"]
        headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}
        return server.api.get("/files?path=/etc/hostname", headers=headers).status_code

    assert [status(child, child), status(child, parent), status(parent, child)] == [200, 401, 401]
    assert child.traffic_access_token not in [None, parent.traffic_access_token]
    secrets = [server.key, parent.traffic_access_token, server.detail(parent)["envdAccessToken"]]
    assert not [secret for secret in secrets if secret in server.log.read_text()]
