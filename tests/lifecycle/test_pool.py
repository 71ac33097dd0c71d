"""VMs and VMMs that are made ahead of time, and what any restore costs."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import MIB, host, wait_for
from harness.guest import ask, connect, create, sh, snapshot, start_keeper
from harness.guest_memory import mapped_files, vmm_of
from harness.world import PORT, PUBLIC, greetings

HITS = 'aenv_pool_requests_total{outcome="hit"}'


@pytest.fixture
def pool(server):
    with server.configured("[pool]\nspares_per_template = 2\nmax_spares = 2"):
        yield


def await_spares(server, count):
    wait_for(f"{count} spares", lambda: server.metrics()["aenv_pool_spares"] == count)


def demand(server, template):
    for _ in range(2):
        create(template).kill()
    await_spares(server, 2)


def test_a_sandbox_from_the_pool_is_as_fresh_as_any_other(server, pool, world):
    parent = create(envs={"FROM": "the template"})
    start_keeper(parent)
    snapshot(parent, "wanted")
    demand(server, "wanted")

    frozen = time.time()
    wait_for("their clocks to fall behind", lambda: time.time() > frozen + 3)
    free, shut = create("wanted", envs={"OWN": "1"}), create("wanted", allow_internet_access=False)

    assert server.metrics()[HITS] == 2
    for sandbox, own in [(free, "1"), (shut, "")]:
        asked = time.time()
        assert asked - 1.5 < float(ask(sandbox, "__import__('time').time()")) < time.time() + 1
        assert (
            sh(sandbox, "echo $E2B_SANDBOX_ID,$FROM,$OWN")
            == f"{sandbox.sandbox_id},the template,{own}"
        )
    assert len({ask(it, "os.urandom(16).hex()") for it in [parent, free, shut]}) == 3
    token = server.detail(free)["envdAccessToken"]
    headers = {"E2b-Sandbox-Id": shut.sandbox_id, "X-Access-Token": token}
    assert server.api.get("/files?path=/etc/hostname", headers=headers).status_code == 401
    heard = [greetings(it, [f"{PUBLIC}/{PORT}"])[0].split()[0] for it in [free, shut]]
    assert heard == ["hello", "refused"]


def test_spares_follow_their_name_and_one_that_died_is_passed_over(server, pool):
    source = create()
    (own,) = server.vmms()
    snapshot(source, "wanted")
    demand(server, "wanted")
    for pid in server.vmms().keys() - {own}:
        os.kill(pid, signal.SIGKILL)
    create("wanted").kill()

    sh(source, "echo moved >note")
    snapshot(source, "wanted")
    sandbox = create("wanted")
    assert sh(sandbox, "cat note") == "moved"
    sandbox.kill()

    demand(server, "wanted")
    server.api.delete("/templates/wanted").raise_for_status()
    wait_for("its spares to go", lambda: server.vmms().keys() == {own})


def test_any_start_takes_a_standby_vmm_and_one_that_died_is_passed_over(server):
    def standbys(*others):
        wait_for("standbys", lambda: server.metrics()["aenv_pool_standby_vmms"] == 2)
        wait_for("other VMMs to go", lambda: len(server.vmms().keys() - set(others)) == 2)
        return server.vmms().keys() - set(others)

    def vmm_with_a_guest():
        return max(server.vmms(), key=host.private_bytes)

    with server.configured("[pool]\nstandby_vmms = 2"):
        ready, sandbox = standbys(), create()
        own = vmm_with_a_guest()
        assert own in ready
        sh(sandbox, "echo kept >note")

        ready = standbys(own)
        sandbox.pause()
        sandbox.connect()
        assert sh(sandbox, "cat note") == "kept"
        own = vmm_with_a_guest()
        assert own in ready

        for pid in standbys(own):
            os.kill(pid, signal.SIGKILL)
        wait_for("their end", lambda: server.vmms().keys() == {own})
        booted = server.api.post("/sandboxes", json={"templateID": "base", "memoryMB": 256})
        assert booted.status_code == 201, booted.text
        standbys_and_sandboxes = 4
        wait_for("others", lambda: len(server.vmms()) == standbys_and_sandboxes)
    assert len(server.vmms()) == 2


def moved_by(pid):
    lines = Path(f"/proc/{pid}/io").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("rchar", "wchar")))


@contextmanager
def tracing(pids, *options):
    """Has strace follow these processes, and all that they start."""

    def is_traced(thread):
        return not Path(f"/proc/{thread}").exists() or host.status_of(thread)["TracerPid"] != ["0"]

    command = ["strace", "-qq", "-f", "-e", "trace=execve,execveat", *options]
    with subprocess.Popen([*command, *(f"-p{pid}" for pid in pids)]) as tracer:
        try:
            threads = [it.name for pid in pids for it in Path(f"/proc/{pid}/task").iterdir()]
            wait_for("the tracer", lambda: all(map(is_traced, threads)))
            yield
        finally:
            tracer.terminate()


def programs_in(trace):
    lines = trace.read_text().splitlines()
    return [Path(line.split('"')[1]).name for line in lines if 'execve("' in line]


def test_a_vmm_that_cannot_be_spliced_is_replaced_by_one_that_is_not(server, tmp_path):
    sh(sandbox := create(), "echo kept >/dev/shm/note")
    sandbox.pause()
    # A process can have only one tracer.
    with tracing([server.worker()], "-o", tmp_path / "trace"):
        connect(sandbox)
    one_vmm = {"qemu": ["qemu-system-x86_64"], "firecracker": ["jailer", "firecracker"]}
    # The `qemu10` suite starts its QEMU through the dynamic loader.
    programs = [it for it in programs_in(tmp_path / "trace") if not it.startswith("ld-linux")]
    assert programs[-len(one_vmm[server.engine]) :] == one_vmm[server.engine]
    assert set(programs) == set(one_vmm[server.engine])
    assert sh(sandbox, "cat /dev/shm/note") == "kept"
    assert len(mapped_files(vmm_of(server, sandbox))) == 1


def test_a_restore_starts_only_its_vmm_and_costs_the_same_for_any_size(server, tmp_path, report):
    def restore(memory_mib):
        made = server.api.post("/sandboxes", json={"templateID": "base", "memoryMB": memory_mib})
        path = f"/sandboxes/{made.raise_for_status().json()['sandboxID']}"
        server.api.post(f"{path}/pause").raise_for_status()
        wait_for("its commit", lambda: server.api.get(path).json()["snapshotStage"] == "committed")
        pids, trace = [server.worker(), server.storage()], tmp_path / "trace"
        with tracing(pids, "--detach-on=execve", "-o", trace):
            before = sum(map(moved_by, pids))
            server.api.post(f"{path}/resume").raise_for_status()
            moved = sum(map(moved_by, [*pids, *server.vmms()])) - before
        server.api.delete(path)
        return programs_in(trace), moved

    (programs, small), (_, large) = restore(256), restore(2048)
    expected = {"qemu": ["qemu-system-x86_64"], "firecracker": ["jailer"]}
    assert programs == expected[server.engine]
    report(f"a restore moved {small / MIB:.1f} MiB at 256 MiB, and {large / MIB:.1f} MiB at 2048")
    assert large - small < (2048 - 256) * MIB / 100
