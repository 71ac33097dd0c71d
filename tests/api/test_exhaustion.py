"""A workload that takes all of something gets Linux's own error, and the sandbox goes on."""

import time

import pytest
from e2b import CommandExitException, NotEnoughSpaceException

from harness import MIB, PATIENCE, wait_for
from harness.guest import create, sh

# Grows in small steps, and keeps running code that the kernel would like to evict.
HOG = """
import json, decimal, re
held = []
while True:
    held.append(b"x" * (1 << 18))
    re.sub("1", "2", json.dumps([str(decimal.Decimal(len(held)).sqrt())]))
"""

# Forks until it cannot, says why, and goes on taking any pid that comes free.
BOMB = """
$| = 1;
while (1) {
    my $child = fork;
    if (!defined $child) { print "$!\\n" unless $told++; sleep 1 }
    elsif (!$child) { sleep }
}
"""


def failure(sandbox, script, **options):
    with pytest.raises(CommandExitException) as failed:
        sh(sandbox, script, **options)
    return failed.value


def test_a_memory_hog_is_killed_and_its_neighbour_is_not(server, report):
    sandbox = create()
    neighbour = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    began = time.monotonic()
    assert failure(sandbox, 'python3 -c "$HOG"; exit $?', envs={"HOG": HOG}).exit_code == 137
    report(f"a hog filled 512 MiB and was killed in {time.monotonic() - began:.0f} s")

    def kernel_log():
        log = server.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").json()["logs"]
        return [entry["message"] for entry in log if entry["fields"]["logger"] == "kernel"]

    [kill] = wait_for("the kill to be logged", kernel_log)
    assert kill.startswith("Out of memory: Killed process") and "(python3)" in kill
    assert "MemoryError" in failure(sandbox, "python3 -c 'bytearray(1 << 40)'").stderr
    neighbour.send_stdin("alive")
    neighbour.close_stdin()
    assert neighbour.wait().stdout == "alive"


def test_streaming_files_through_the_last_of_memory_kills_nothing(server):
    script = """
import re
free = int(re.search(r"MemAvailable: *(\\d+)", open("/proc/meminfo").read())[1]) << 10
held, block = b"x" * (free - (24 << 20)), bytearray(1 << 20)
with open("file", "w+b", buffering=0) as file:
    written = sum(file.write(block) for _ in range(128))
    file.seek(0)
    print(written, sum(iter(lambda: file.readinto(block), 0)))
"""
    streamed = sh(create(), 'python3 -c "$SCRIPT"', envs={"SCRIPT": script})
    assert streamed.split() == [str(128 * MIB)] * 2


@pytest.mark.parametrize("user", ["user", "root"])
def test_a_fork_bomb_gets_eagain_and_the_next_command_can_end_it(server, user):
    sandbox = create()
    bomb = sandbox.commands.run(
        'exec perl -e "$BOMB"', envs={"BOMB": BOMB}, user=user, background=True, timeout=0
    )
    assert next(iter(bomb))[0] == "Resource temporarily unavailable\n"

    # File work takes a new thread in envd, and a pipeline takes new processes.
    sandbox.files.write("note", "written")
    assert sh(sandbox, "cat ~user/note | cat", user=user) == "written"
    group = f"/sys/fs/cgroup$(cut -d: -f3 /proc/{bomb.pid}/cgroup)"
    group, held, limit = sh(sandbox, f"cd {group}; pwd; cat pids.current pids.max").split()
    assert int(held) >= int(limit) > 512

    sh(sandbox, f"kill -KILL -- -{bomb.pid}", user=user)
    with pytest.raises(CommandExitException):
        bomb.wait()
    wait_for("its cgroup to go", lambda: sh(sandbox, f"test -e {group} || echo gone"))


def test_a_container_runtime_could_have_its_own_cgroups(server):
    sandbox = create()
    script = """cd /sys/fs/cgroup && echo +cpu +io +memory +pids >cgroup.subtree_control &&
        mkdir runtime && echo $$ >runtime/cgroup.procs && cat /proc/self/cgroup runtime/memory.max"""
    assert sh(sandbox, script, user="root").split() == ["0::/runtime", "max"]
    assert sh(sandbox, "cat /proc/self/cgroup").startswith("0::/commands/")


def test_a_full_disk_refuses_writes_and_uploads_but_commands_still_start(server):
    sandbox = create()
    fill = "fallocate -l 1T filler; cat /dev/zero >>filler"
    assert failure(sandbox, fill).stderr.count("No space left on device") == 2

    for upload in [
        lambda: sandbox.files.write("small", "x" * 65536),
        lambda: sandbox.files.write("large", bytes(32 * MIB), request_timeout=PATIENCE),
        lambda: sandbox.files.write("streamed", (bytes(MIB) for _ in range(32))),
        lambda: sandbox.files.write("packed", bytes(MIB), gzip=True),
        lambda: sandbox.files.write("in/a/new/folder", "x" * 65536, user="root"),
    ]:
        with pytest.raises(NotEnoughSpaceException, match="No space left on device"):
            upload()

    sh(sandbox, "rm filler && sync")
    sandbox.files.write("small", "fits")
    assert sh(sandbox, "cat small") == "fits"
