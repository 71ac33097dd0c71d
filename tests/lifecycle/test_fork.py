"""A child is its parent at one instant, and then goes its own way."""

import time

import pytest

from harness import wait_for
from harness.guest import ask, create, each, fork, sh, start, start_keeper

pytestmark = pytest.mark.usefixtures("server")


def test_a_child_has_its_parents_files_memory_and_processes():
    parent = create(envs={"TASK": "one"}, metadata={"run": "7"})
    parent.files.write("notes.txt", "from the parent")
    keeper = start_keeper(parent)
    secret = ask(parent, "(secret := os.urandom(16).hex())")
    # Nobody reads this output, so at the fork it is blocked on a connection that no child has.
    flood = start(parent, "until [ -e /tmp/enough ]; do printf '%4096s'; done; touch /tmp/through")
    ticker = start(parent, "while echo tick; do sleep 0.2; done")
    assert "tick" in next(iter(ticker))[0]

    for child in fork(parent, 2):
        assert child.files.read("notes.txt") == "from the parent"
        assert ask(child, "secret, os.getpid()") == str((secret, keeper))
        assert {process.pid for process in child.commands.list()} == {keeper, flood.pid, ticker.pid}
        assert "tick" in next(iter(child.commands.connect(ticker.pid)))[0]
        child.files.write("/tmp/enough", "")
        wait_for("the flood to run on", lambda child=child: child.files.exists("/tmp/through"))
        assert sh(child, "echo $TASK") == "one"
        assert child.get_info().metadata == {"run": "7"}

    assert "tick" in next(iter(ticker))[0], "the parent's own stream goes on"


def test_no_write_reaches_another_sandbox_and_the_parents_end_harms_no_child():
    parent = create()
    start_keeper(parent)
    sh(parent, "head -c 1M /dev/zero > shared; echo before > own; sync")
    family = [parent, *fork(parent, 3)]

    def write(sandbox):
        name = sandbox.sandbox_id
        ask(sandbox, f"(name := {name!r})")
        sh(sandbox, f"echo {name} | tee own {name} | dd of=shared conv=notrunc; sync")

    def check(sandbox):
        name = sandbox.sandbox_id
        assert ask(sandbox, "name") == name
        from_disk = "echo 3 > /proc/sys/vm/drop_caches; cd /home/user; cat own; head -n1 shared; ls"
        seen = sh(sandbox, from_disk, user="root").split()
        assert sorted(seen) == sorted([name, name, name, "own", "shared"])

    each(write, family)
    each(check, family)
    assert parent.kill()
    each(check, family[1:])


def test_children_differ_in_identity_and_randomness_and_know_the_time(server):
    parent = create()
    # Else a child that merely kept its parent's clock would pass.
    sh(parent, "date --set 2001-01-01", user="root")
    children = fork(parent, 4)

    def first_command(child):
        before = time.time()
        output = sh(child, "echo $EPOCHREALTIME $SRANDOM$SRANDOM $E2B_SANDBOX_ID").split()
        assert before - 5 < float(output[0]) < time.time() + 1
        assert output[2] == child.sandbox_id
        return output[1]

    assert len(set(each(first_command, children))) == 4
    details = [server.api.get(f"/sandboxes/{s.sandbox_id}").json() for s in [parent, *children]]
    assert len({detail["sandboxID"] for detail in details}) == 5
    assert len({detail["envdAccessToken"] for detail in details}) == 5

    def list_processes(token_of):
        headers = {"E2b-Sandbox-Id": children[0].sandbox_id}
        headers["X-Access-Token"] = token_of["envdAccessToken"]
        return server.api.post("/process.Process/List", json={}, headers=headers).status_code

    assert [list_processes(detail) for detail in details[:3]] == [401, 200, 401]


# Writes a ring of numbered blocks without a break: past the guest's cache, through it with a sync,
# and without one. Each block is read back from the disk before it is written again, and at the end.
WRITER = """
import itertools, mmap, os, sys
SIZE, BLOCKS = 1 << 17, 24
modes = {"direct": os.O_DIRECT, "synced": os.O_DSYNC, "cached": 0}
writers = [os.open(name, os.O_WRONLY | os.O_CREAT | mode) for name, mode in modes.items()]
readers = [os.open(name, os.O_RDONLY | os.O_DIRECT) for name in modes]
buffer = mmap.mmap(-1, SIZE)
def block(number):
    return number.to_bytes(8, "little") * (SIZE // 8)
def check(number):
    for name, file in zip(modes, readers):
        os.preadv(file, [buffer], number % BLOCKS * SIZE)
        if buffer[:] != block(number):
            sys.exit(f"block {number} of {name} is wrong")
for number in itertools.count():
    if number >= BLOCKS:
        check(number - BLOCKS)
    buffer[:] = block(number)
    for file in writers:
        os.pwrite(file, buffer, number % BLOCKS * SIZE)
    if number == BLOCKS:
        open("going", "w").close()
    if os.path.exists("enough"):
        break
for number in range(number - BLOCKS + 1, number + 1):
    check(number)
print("intact")
"""


def test_a_fork_in_the_middle_of_heavy_writing_loses_nothing():
    parent = create()
    parent.files.write("writer.py", WRITER)
    writer = start(parent, "python3 -S writer.py > result.new 2>&1; mv result.new result")
    wait_for("the writer to start", lambda: parent.files.exists("going"))

    children = []
    for _ in range(3):
        children += fork(parent, 1)
        assert writer.pid in [process.pid for process in children[-1].commands.list()]
        children[-1].files.write("enough", "")
    parent.files.write("enough", "")

    verdict = "until [ -e result ]; do sleep 1; done; cat result"
    assert [sh(sandbox, verdict) for sandbox in [parent, *children]] == ["intact"] * 4


def test_a_paused_sandbox_forks_and_stays_paused(server):
    parent = create()
    parent.files.write("note", "asleep")
    parent.pause()
    assert fork(parent, 1)[0].files.read("note") == "asleep"
    assert server.state_of(parent) == "paused"
