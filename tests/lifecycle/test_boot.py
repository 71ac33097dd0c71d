"""A sandbox changes its VM: by a boot from its disk, and by a rollback."""

from e2b import Sandbox

from harness import PATIENCE
from harness.guest import create, sh, snapshot


def test_a_sandbox_boots_at_another_size_and_rolls_back_to_the_first(server):
    sandbox = create()
    sandbox.files.write("note", "first")
    snapshot(sandbox, "small")
    sandbox.files.write("note", "second")
    path = f"/sandboxes/{sandbox.sandbox_id}"

    def state():
        note, _, kib, _ = sh(sandbox, "cat note; echo; head -1 /proc/meminfo").split()
        return note, int(kib) > 512 << 10

    sandbox.pause(request_timeout=PATIENCE)
    how = {"action": "reboot", "memory_mb": 768}
    Sandbox.connect(sandbox.sandbox_id, timeout=3600, on_resume=how, request_timeout=PATIENCE)
    assert state() == ("second", True)

    server.api.post(f"{path}/rollback", json={"snapshotID": "small"}).raise_for_status()
    assert (state(), sandbox.get_info().memory_mb) == (("first", False), 512)
