"""A server whose home is on a filesystem of its own, which loses power, fills up or stalls."""

import os
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from e2b import Sandbox

from harness import MIB, host, wait_for
from harness.disk import Disk
from harness.guest import (
    ask,
    checksum,
    connect,
    create,
    fork,
    sh,
    snapshot,
    start_keeper,
    write_random,
)
from harness.server import Server, assert_refused, own_server
from harness.volumes import create_with, mounts_in, new_volume

SETTINGS = "[capacity]\nmin_free_disk_mib = 64\n[repository]\ncommit_delay_seconds = 3600"


@pytest.fixture(scope="module")
def node(pytestconfig, tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("disk"), pytestconfig.option
    disk = Disk(folder)
    server = Server(folder, options.engine, options.disk_export, SETTINGS, options.limits)
    server.home = disk.folder / "home"
    disk.mount()
    with server.as_the_sdks():
        try:
            server.start()
            yield server, disk
        finally:
            print(server.log.read_text()[-20_000:])
            server.stop()
            disk.unmount()
            disk.image.unlink()


class Rollout:
    """A sandbox with something in memory and something on its disk."""

    def __init__(self):
        self.sandbox = create()
        start_keeper(self.sandbox)
        self.change()

    def change(self):
        self.memory = ask(self.sandbox, "zlib.crc32(data := os.urandom(4 << 20))")
        self.disk = write_random(self.sandbox, "file", 4)

    def is_in(self, sandbox: Sandbox):
        found = ask(sandbox, "zlib.crc32(data)"), checksum(sandbox, "file")
        return found == (self.memory, self.disk)


def test_what_was_acknowledged_survives_a_power_cut(node):
    server, disk = node
    paused, resumed, saved, forked = Rollout(), Rollout(), Rollout(), Rollout()
    (child,) = fork(forked.sandbox, 1)
    forked.sandbox.kill()
    forked.sandbox = child

    def is_fork_durable():
        query = "SELECT durable = origin FROM sandboxes WHERE id = ?"
        with closing(sqlite3.connect(server.home / "node.db")) as database:
            return database.execute(query, [child.sandbox_id]).fetchone() == (1,)

    wait_for("the fork to be durable", is_fork_durable)
    snapshot(saved.sandbox, "saved")
    resumed.sandbox.pause()
    ask(connect(resumed.sandbox), "(data := b'after the pause')")
    paused.sandbox.pause()
    assert server.detail(paused.sandbox)["snapshotStage"] == "durable"
    unsynced = disk.folder / "unsynced"
    unsynced.write_text("in the page cache")

    disk.cut_power()
    server.end(signal.SIGKILL)
    host.kill(server.vmms())
    server.kill_storage_and_holder()
    disk.unmount()
    disk.mount()
    server.start()

    assert not unsynced.exists() or not unsynced.read_text()
    assert paused.is_in(connect(paused.sandbox))
    assert saved.is_in(create("saved"))
    for lost in [resumed, saved, forked]:
        assert server.state_of(lost.sandbox) is None, "it was silently rewound"
        assert server.ending(lost.sandbox)["endReason"] == "node_lost"
        assert server.restore(lost.sandbox).status_code == 201
        assert lost.is_in(connect(lost.sandbox))
    server.delete_all()


def test_a_full_disk_fails_what_needs_room_and_harms_nothing(node):
    server, disk = node
    paused, running, writing, spare = Rollout(), Rollout(), Rollout(), create()
    paused.sandbox.pause()
    wait_for("its slot to go", lambda: len(list((server.home / "slots").iterdir())) == 3)

    filler, logs = disk.fill(), f"/v2/sandboxes/{writing.sandbox.sandbox_id}/logs"
    with ThreadPoolExecutor() as pool:
        try:
            written = pool.submit(writing.change)
            refusal = server.api.post("/sandboxes", json={"templateID": "base"})
            assert_refused(refusal, 429, "capacity.min_free_disk_mib")
            for verb in ["pause", "snapshots"]:
                answer = server.api.post(f"/sandboxes/{running.sandbox.sandbox_id}/{verb}")
                assert_refused(answer, 507, "the node's disk is full")
            wait_for("its write to wait", lambda: "disk_full" in server.api.get(logs).text)
            answer = server.api.post(f"/sandboxes/{writing.sandbox.sandbox_id}/pause")
            assert_refused(answer, 507, "waiting to write")
            assert server.state_of(running.sandbox) == "running"
            assert server.state_of(paused.sandbox) == "paused"
            assert server.is_healthy()
            assert spare.kill()
        finally:
            filler.unlink()
        written.result()

    running.sandbox.pause()
    for rollout in [paused, running, writing]:
        assert rollout.is_in(connect(rollout.sandbox))
    writing.sandbox.kill()
    assert [it["kind"] for it in server.ending(writing.sandbox)["incidents"]] == ["disk_full"]
    server.delete_all()


def test_a_writer_whose_vm_dies_on_a_full_disk_keeps_its_writes(node):
    server, disk = node
    volume = new_volume(server, "data")
    writer = create_with(server, ("data", "/data"))
    sh(writer, "echo kept >/data/file; sync")
    filler = disk.fill()
    try:
        host.kill(server.vmms())
        wait_for("a try", lambda: "a lost sandbox's volumes" in server.log.read_text())
    finally:
        filler.unlink()
    assert mounts_in(server.ending(writer)) == {"/data": "unflushed"}
    assert volume.read_file("/file") == "kept\n"
    server.delete_all()


def test_a_short_disk_is_named_with_what_holds_it_and_nothing_is_deleted_for_it(node):
    server, disk = node
    paused, running = Rollout(), create()
    paused.sandbox.pause()

    def refusal():
        return server.api.post("/sandboxes", json={"templateID": "base"})

    filler = disk.fill()
    try:
        os.truncate(filler, filler.stat().st_size - 30 * MIB)
        wait_for("a warning", lambda: "running out of space" in server.log.read_text())
        assert_refused(refusal(), 429, f"the disk of {server.home}")
        running.kill()
        wait_for("its slot to go", lambda: not server.files("slots"))
        assert_refused(answer := refusal(), 507, "MiB by other files")
        assert "MiB by the repository (templates, snapshots and 1 paused" in answer.text
    finally:
        filler.unlink()
    assert paused.is_in(connect(paused.sandbox))
    server.delete_all()


def test_a_repository_on_the_same_disk_is_not_copied_into_the_cache(node):
    server, _ = node
    source = create()
    written = write_random(source, "data", 32)
    snapshot(source, "large")
    source.kill()
    wait_for("the commit to take its files", lambda: not server.staged())
    assert checksum(create("large"), "data") == written
    assert sum(host.file_sizes(server.home / "cache").values()) < 16 * MIB
    server.delete_all()


def assert_served_during_a_stall(disk, write, request):
    """For ten seconds, `request` is answered while more `write`s wait than the server has threads."""
    count = 2 * os.cpu_count() + 2
    with ThreadPoolExecutor(count) as pool:
        with disk.stalled():
            writes = [pool.submit(write, number) for number in range(count)]
            end = time.monotonic() + 10
            while time.monotonic() < end:
                assert request()
            assert not any(it.done() for it in writes)
        for it in writes:
            it.result()


def test_running_sandboxes_are_served_while_the_databases_disk_stalls(node):
    server, disk = node
    served, changed = create(), create()
    assert_served_during_a_stall(
        disk, lambda number: changed.set_timeout(600 + number), served.is_running
    )
    server.delete_all()


def test_running_sandboxes_are_served_while_the_repositorys_disk_stalls(tmp_path, options):
    disk = Disk(tmp_path)
    disk.mount()
    try:
        with own_server(tmp_path, options, f'[repository]\npath = "{disk.folder}/repository"'):
            sandbox = create()
            assert_served_during_a_stall(
                disk,
                lambda number: snapshot(sandbox, f"stalled-{number}"),
                lambda: sh(sandbox, "echo served") == "served",
            )
    finally:
        disk.unmount()
        disk.image.unlink()
