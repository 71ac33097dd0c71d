"""However a guest's memory was put together and captured, its snapshot has exactly its bytes."""

import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox

from harness import PATIENCE, host, wait_for
from harness.guest import ask, connect, create, fork, sh, start, start_keeper
from harness.guest_memory import differing_pages, mapped_files, vmm_of

BALLOON = "cd /sys/bus/virtio/drivers/virtio_balloon"
# Linux reports free blocks only while 32 more of their size are free. This leaves too few of the largest size.
STOP_THE_BALLOON = """
echo 10 >/sys/module/page_reporting/parameters/page_reporting_order
mount -t tmpfs -o size=1G ballast /mnt
fallocate -l $(awk '/MemAvailable/ {print $2 - 140 * 1024}' /proc/meminfo)K /mnt/ballast
"""
COUNT_REPORTS = f"{BALLOON} && grep -w virtio* /proc/interrupts | awk '{{print $2}}'"


@pytest.fixture
def _standbys(server):
    """Their networks exist before their guests do, so frames can arrive there during a load."""
    with server.configured("[pool]\nstandby_vmms = 2"):
        yield


def pause_and_crash(server, sandbox):
    """Leaves the VMM frozen at the instant of its snapshot, so that the two can be compared."""
    server.crash_file.write_text("sync 1")
    with suppress(httpx.TransportError):
        server.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause").raise_for_status()
    assert server.process.wait(PATIENCE) == -signal.SIGKILL


@contextmanager
def frames_arriving(server):
    """Sends datagrams into the network of each VMM that there is now, from before it has a guest."""
    senders, over = [], threading.Event()
    for vmm in server.vmms():
        with suppress(FileNotFoundError), host.in_network_of(vmm):
            senders.append(socket.socket(type=socket.SOCK_DGRAM))

    def send():
        while not over.wait(0.005):
            for sender in senders:
                with suppress(OSError):
                    sender.sendto(os.urandom(1000), socket.MSG_DONTWAIT, ("169.254.77.2", 9))

    (thread := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        for sender in senders:
            sender.close()


@pytest.mark.usefixtures("_standbys")
@pytest.mark.parametrize("has_balloon", [True, False], ids=["balloon", "no balloon"])
def test_each_generations_snapshot_equals_its_guests_memory(server, options, has_balloon, report):
    if options.gateway:
        pytest.skip("a cluster would take the sandbox away from a node that crashes")
    sandbox = create()
    sandbox.files.write("busy.py", Path(__file__).with_name("busy_guest.py").read_text())
    job = start(sandbox, "exec python3 -S busy.py")
    next(iter(job))
    job.disconnect()
    if not has_balloon:
        sh(sandbox, STOP_THE_BALLOON, user="root")
        assert ask(sandbox, "64") == "ok"
        # What the balloon has taken so far is lacking only in this VM.
        sandbox.pause()
        connect(sandbox)
    reports = int(sh(sandbox, COUNT_REPORTS))
    freed, precopies, random_bytes = 0, 0, set()

    for generation in range(generations := 20 if options.full else 4):
        # In every other generation, enough is written for the fork to copy it beforehand.
        assert ask(sandbox, str(64 if generation % 2 == 0 else 1)) == "ok"
        with frames_arriving(server):
            (child,) = fork(sandbox, 1)
        random_bytes |= {sh(it, "od -N16 -x /dev/urandom") for it in [sandbox, child]}
        if generation % 4 >= 2:
            sandbox, child = child, sandbox
        child.kill()

        vmm = vmm_of(server, sandbox)
        precopies += server.metrics()['aenv_step_seconds_count{step="precopy"}']
        pause_and_crash(server, sandbox)
        written, others = differing_pages(server, sandbox, vmm)
        # The balloon takes a free page away from the VMM, without the snapshot's knowing.
        assert not written and (has_balloon or not others), (generation, *written, *others)
        # Firecracker puts zeros in the place of such a page.
        assert options.engine != "firecracker" or not any(map(any, others.values()))
        freed += len(others)
        server.start()
        wait_for("a standby", lambda: server.metrics()["aenv_pool_standby_vmms"] == 2)
        with frames_arriving(server):
            connect(sandbox)

    assert (int(sh(sandbox, COUNT_REPORTS)) > reports) == has_balloon
    assert ask(sandbox, "0") == "ok" and len(random_bytes) == 2 * generations and precopies
    report(f"{generations} generations differed only in {freed} pages that the balloon had taken")


def test_a_resumed_grandchild_maps_its_ancestors_files_and_no_cousins(server):
    parent, stranger = create(), create()
    start_keeper(parent)
    checksum = ask(parent, "zlib.crc32(data := os.urandom(32 << 20))")
    sibling, child = fork(parent, 2)
    (grandchild,) = fork(child, 1)
    (cousin,) = fork(stranger, 1)
    grandchild.pause()
    assert ask(connect(grandchild), "zlib.crc32(data)") == checksum

    files = {it: set(mapped_files(vmm_of(server, it))) for it in [stranger, sibling, cousin]}
    own = set(mapped_files(vmm_of(server, grandchild)))
    assert files[sibling] <= own and own & files[cousin] == files[stranger]
    if server.engine == "firecracker":
        in_jail = Path(f"/proc/{vmm_of(server, grandchild)}/root").glob("memory-*")
        assert {str(path.stat().st_ino) for path in in_jail} <= own


def test_a_guest_with_memory_on_both_sides_of_the_gap_below_4_gib_is_spliced(server):
    body = {"templateID": "base", "memoryMB": 4608, "timeout": 3600}
    made = server.api.post("/sandboxes", json=body).raise_for_status().json()
    start_keeper(parent := Sandbox.connect(made["sandboxID"], timeout=3600))
    checksum = ask(parent, "zlib.crc32(data := os.urandom(8 << 20))")
    (child,) = fork(parent, 1)
    inherited = set(mapped_files(vmm_of(server, child)))
    child.pause()
    assert ask(connect(child), "zlib.crc32(data)") == checksum
    assert inherited <= set(mapped_files(vmm_of(server, child)))


def test_where_ptrace_is_forbidden_a_guest_maps_one_file_and_doctor_says_so(server):
    start_keeper(sandbox := create())
    checksum = ask(sandbox, "zlib.crc32(data := os.urandom(8 << 20))")
    sandbox.pause()
    server.end()
    with ThreadPoolExecutor(1, initializer=host.forbid_ptrace) as confined:
        confined.submit(server.start).result()
        command = server.command("doctor", f"--engine={server.engine}")
        doctor = confined.submit(subprocess.check_output, command, text=True).result()
    try:
        assert "ptrace is forbidden" in doctor
        (child,) = fork(connect(sandbox), 1)
        for each in [sandbox, child]:
            assert ask(each, "zlib.crc32(data)") == checksum
            assert len(mapped_files(vmm_of(server, each))) == 1
    finally:
        server.end()
        server.start()
