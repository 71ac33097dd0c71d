"""Sandboxes that start from a disk: at another size, or without their memory."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from e2b import GuestUnresponsiveException, Sandbox, SandboxException

from harness import PATIENCE, wait_for
from harness.guest import ask, connect, create, fork, sh, silence, start_keeper
from harness.server import assert_refused


def boot_id(sandbox):
    return sandbox.files.read("/proc/sys/kernel/random/boot_id")


def size_of(sandbox):
    """Its CPUs, and its memory to the next 256 MiB, as its kernel sees them."""
    cpus, _, kib, _ = sh(sandbox, "nproc; grep MemTotal /proc/meminfo").split()
    return int(cpus), -(-int(kib) // (256 << 10)) * 256


def reboot(sandbox, **size):
    how = {"action": "reboot", **size}
    return Sandbox.connect(
        sandbox.sandbox_id, timeout=3600, on_resume=how, request_timeout=PATIENCE
    )


def test_another_size_boots_the_snapshots_disk_and_then_forks_like_any_sandbox(server):
    source = create(envs={"TASK": "one"})
    first_boot = boot_id(source)
    source.files.write("note", "not yet on disk")
    source.pause()
    snapshot = source.create_snapshot().snapshot_id
    assert boot_id(create(snapshot, cpu_count=1, memory_mb=512)) == first_boot

    with server.configured("[limits]\nmax_cpus = 2\nmax_memory_mib = 1024"):
        large = create(snapshot, cpu_count=2, memory_mb=1024)
        start_keeper(large)
        ask(large, "(state := 7)")
        (child,) = fork(large, 1)
        assert (size_of(child), ask(child, "state")) == ((2, 1024), "7")
        assert sh(child, "cat note; echo; echo $TASK") == "not yet on disk\none"
        assert (child.get_info().cpu_count, child.get_info().memory_mb) == (2, 1024)

        for size, cause in [
            ({"cpuCount": 3}, "CPUs is from 1 to 2"),
            ({"cpuCount": 0}, "CPUs"),
            ({"memoryMB": 1152}, "memory in MiB is from 256 to 1024"),
        ]:
            answer = server.api.post("/v2/sandboxes", json={"templateID": "base", **size})
            assert_refused(answer, 400, cause)


def test_a_kernel_can_patch_code_that_its_other_cpu_is_running(server):
    """Each boot does so a few times. Here the scheduler's code is patched thousands of times."""
    with server.configured("[limits]\nmax_cpus = 2"):
        sandbox = create(cpu_count=2)
        script = """
            taskset 2 sh -c 'yes | while read -r line; do echo; done | cat' >/dev/null 2>&1 &
            taskset -p 1 $$ >/dev/null
            for round in $(seq 300); do
                echo 1 >/proc/sys/kernel/sched_schedstats
                echo 0 >/proc/sys/kernel/sched_schedstats
            done
            echo $round
        """
        assert sandbox.commands.run(script, user="root", timeout=PATIENCE).stdout == "300\n"


def test_a_filesystem_pause_stores_no_memory_and_keeps_every_write(server):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    first_boot, stored = boot_id(sandbox), server.files("store")
    sandbox.files.write("note", "not yet on disk")
    sandbox.pause(mode="filesystem")
    assert server.detail(sandbox)["pauseMode"] == "filesystem"
    assert not [path for path in server.files("store") - stored if ".state" in path.name]
    assert not sandbox.is_running()

    for booted in [fork(sandbox, 1)[0], connect(sandbox)]:
        assert booted.files.read("note") == "not yet on disk"
        assert boot_id(booted) != first_boot
    # The object from before has the same token.
    assert sh(sandbox, "echo $E2B_SANDBOX_ID") == sandbox.sandbox_id
    assert "pauseMode" not in server.detail(sandbox)


def test_the_deadline_can_pause_the_filesystem_alone(server):
    body = {"templateID": "base", "autoPauseMemory": False}
    waking = {**body, "autoResume": {"enabled": True}}
    assert_refused(server.api.post("/v2/sandboxes", json=waking), 400, "reboot")
    assert_refused(server.api.post("/v2/sandboxes", json={**body, "autoPause": False}), 400, "kill")
    sandbox = Sandbox.connect(server.api.post("/v2/sandboxes", json=body).json()["sandboxID"])
    sandbox.set_timeout(0)
    assert wait_for("the pause", lambda: server.detail(sandbox).get("pauseMode")) == "filesystem"


def test_a_filesystem_snapshot_boots_and_its_source_goes_on(server):
    source = create()
    start_keeper(source)
    ask(source, "(state := 7)")
    source.files.write("note", "before")
    snapshot = source.create_snapshot(mode="filesystem").snapshot_id
    source.files.write("note", "after")

    booted = create(snapshot)
    assert (booted.files.read("note"), booted.commands.list()) == ("before", [])
    (child,) = fork(source, 1)
    assert (child.files.read("note"), ask(child, "state")) == ("after", "7")


def test_a_reboot_loses_no_write_and_is_the_only_way_to_another_size(server):
    sandbox = create()
    first_boot = boot_id(sandbox)
    sandbox.files.write("note", "not yet on disk")
    sandbox.pause()
    path = f"/v2/sandboxes/{sandbox.sandbox_id}/connect"
    assert_refused(server.api.post(path, json={"memoryMB": 768}), 400, "only by a boot")
    assert server.detail(sandbox)["pauseMode"] == "full"

    reboot(sandbox, memory_mb=768)
    assert (sandbox.files.read("note"), size_of(sandbox)) == ("not yet on disk", (1, 768))
    assert (boot_id(sandbox) != first_boot, sandbox.get_info().memory_mb) == (True, 768)


def test_a_guest_that_does_not_answer_is_saved_as_it_is_and_rescued_by_a_reboot(server):
    sandbox = create()
    sh(sandbox, "echo kept > note; sync")
    silence(server, sandbox)
    path = f"/sandboxes/{sandbox.sandbox_id}"
    for strict in [{"requireHealthyGuest": True}, {"memory": False}]:
        assert_refused(server.api.post(f"{path}/pause", json=strict), 503, "does not answer")
    sandbox.pause()
    assert sandbox.get_info().envd_unresponsive_at_pause

    with pytest.raises(GuestUnresponsiveException):
        connect(sandbox)
    assert reboot(sandbox).files.read("note") == "kept\n"
    assert not sandbox.get_info().envd_unresponsive_at_pause
    assert "without the writes" in server.api.get(f"/v2{path}/logs?level=warn").text


def test_a_guest_that_stalls_its_flush_holds_up_no_snapshot(server):
    sandbox = create()
    throttle = """
        cd /sys/fs/cgroup; echo +io > cgroup.subtree_control; mkdir slow
        echo "$(cat /sys/block/vda/dev) wbps=4096" > slow/io.max; echo $$ > slow/cgroup.procs
        head -c 8M /dev/urandom > /root/unwritten
    """
    sh(sandbox, throttle, user="root")
    sandbox.create_snapshot(name="stalled")
    stored = json.loads((server.home / "repository/names/stalled/default.json").read_text())
    assert not stored["manifest"]["flushed"]
    assert sh(create("stalled"), "wc -c < /root/unwritten", user="root") == str(8 << 20)


def test_a_filesystem_pause_keeps_every_upload_that_it_let_through(server):
    sandbox, acknowledged = create(), []

    def upload_until_refused(name):
        with suppress(SandboxException, httpx.TransportError):
            for number in itertools.count():
                sandbox.files.write(f"uploads/{name}-{number}", "kept")
                acknowledged.append(f"{name}-{number}")

    with ThreadPoolExecutor() as pool:
        uploads = pool.map(upload_until_refused, "abcd")
        wait_for("some uploads", lambda: len(acknowledged) > 20)
        sandbox.pause(mode="filesystem")
        list(uploads)
    assert set(acknowledged) <= set(sh(connect(sandbox), "cd uploads; grep -l kept *").split())
