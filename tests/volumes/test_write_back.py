"""What becomes of a writer's writes when it or its node fails, and of a deleted volume's space."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx

from harness import MIB, PATIENCE, host, settle, wait_for
from harness.guest import connect, sh, silence, write_random
from harness.server import assert_refused
from harness.volumes import create_with, mounts_in, new_volume

DATA = ("data", "/data")


def kill_until_crash(server, writer, step):
    server.crash_file.write_text(f"{step} 1")
    with suppress(httpx.TransportError):
        server.api.delete(f"/sandboxes/{writer.sandbox_id}")
    assert server.process.wait(PATIENCE) == -signal.SIGKILL
    server.start()


def test_a_crash_at_each_step_leaves_the_old_content_or_the_new(server):
    volume = new_volume(server, "data")
    volume.write_file("/file", stored := "first\n")
    for step in ["flush", "freeze", "store", "upload_volume", "switch_volume", "record"]:
        writer = create_with(server, DATA)
        sh(writer, f"echo {step} >/data/file")
        kill_until_crash(server, writer, step)
        server.collect()
        # The repository is read behind the server's back, because a read through it asks the writer.
        assert content_in_repository(server) in [stored, f"{step}\n"], step

        if server.state_of(writer):
            assert sh(writer, "cat /data/file") == step
            writer.kill()
        assert volume.read_file("/file") == (stored := f"{step}\n")


def content_in_repository(server):
    """Copies the volume's document under another name and without its writer, and reads that."""
    folder = server.home / "repository/volumes"
    document = json.loads(max((folder / "data").glob("*.json")).read_text())
    document["value"] |= {"name": "seen", "id": "seen", "writer": None}
    (folder / "seen").mkdir()
    (folder / "seen" / f"{1:020}.json").write_text(json.dumps(document))
    text = server.api.get("/volumecontent/seen/file?path=/file").raise_for_status().text
    shutil.rmtree(folder / "seen")
    return text


def test_a_guest_that_does_not_flush_leaves_the_volume_as_a_power_cut_would(server):
    volume = new_volume(server, "data")
    writer = create_with(server, DATA)
    sh(writer, "echo synced >/data/file; sync /data/file /data")
    silence(server, writer)
    copy = server.api.post("/volumes", json={"name": "copy", "fromVolume": "data"})
    assert_refused(copy, 409, "does not flush")
    writer.kill(request_timeout=PATIENCE)
    assert mounts_in(server.ending(writer)) == {"/data": "unflushed"}
    assert volume.read_file("/file") == "synced\n"


def test_a_writer_can_be_killed_without_its_writes(server):
    volume = new_volume(server, "data")
    volume.write_file("/file", "old")
    writer = create_with(server, DATA)
    sh(writer, "echo new >/data/file; sync")
    server.api.delete(f"/sandboxes/{writer.sandbox_id}?discardWrites=true").raise_for_status()
    ending = server.ending(writer)
    assert (mounts_in(ending), ending["sound"]) == ({"/data": "discarded"}, True)
    assert sh(create_with(server, DATA), "cat /data/file") == "old"


def test_writes_that_a_failed_kill_may_have_saved_are_not_called_discarded(server):
    volume = new_volume(server, "data")
    writer = create_with(server, DATA)
    sh(writer, "echo new >/data/file")
    kill_until_crash(server, writer, "switch_volume")
    server.api.delete(f"/sandboxes/{writer.sandbox_id}?discardWrites=true").raise_for_status()
    ending = server.ending(writer)
    assert (mounts_in(ending), ending["sound"]) == ({"/data": "interrupted"}, False)
    assert volume.read_file("/file") == "new\n"


def test_a_writer_whose_vm_dies_while_no_server_runs_leaves_what_it_had_synced(server):
    volume = new_volume(server, "data")
    writer = create_with(server, DATA)
    sh(writer, "echo synced >/data/file; sync")
    server.end()
    host.kill(server.vmms())
    server.start()
    assert mounts_in(server.ending(writer)) == {"/data": "unflushed"}
    assert volume.read_file("/file") == "synced\n"


def test_a_vmm_that_dies_during_the_kill_leaves_what_its_guest_had_synced(server):
    volume = new_volume(server, "data")
    writer = create_with(server, DATA)
    sh(writer, "echo synced >/data/file; sync")
    silence(server, writer)
    with ThreadPoolExecutor() as pool:
        killed = pool.submit(writer.kill, request_timeout=PATIENCE)
        wait_for("the kill", lambda: "without the guest's last report" in server.log.read_text())
        host.kill(server.vmms())
        killed.result()
    assert mounts_in(server.ending(writer)) == {"/data": "unflushed"}
    assert volume.read_file("/file") == "synced\n"


def test_a_lost_writer_is_restored_as_the_writer_unless_the_volume_has_changed(server):
    volume = new_volume(server, "data")
    writer = create_with(server, DATA)

    def lose(text):
        sh(writer, f"echo {text} >/data/file; sync")
        host.kill(server.vmms())
        assert mounts_in(server.ending(writer)) == {"/data": "unflushed"}
        assert volume.read_file("/file") == f"{text}\n"

    lose("first")
    reader = create_with(server, (*DATA, True))
    assert_refused(server.restore(writer), 409, reader.sandbox_id)
    reader.kill()
    server.restore(writer).raise_for_status()
    assert mounts_in(server.detail(connect(writer))) == {"/data": "writer"}
    lose("second")
    volume.write_file("/file", "newer", force=True)
    server.restore(writer).raise_for_status()
    assert mounts_in(server.detail(writer)) == {"/data": "copy"}
    sh(writer, "echo third >/data/file")
    writer.kill()
    assert volume.read_file("/file") == "newer"


def test_a_restored_writer_takes_its_volume_back_to_its_restore_point(server):
    volume = new_volume(server, "data")
    writer = create_with(server, DATA)
    sh(writer, "echo early >/data/file")
    writer.pause()
    sh(connect(writer), "echo late >>/data/file; sync")
    host.kill(server.vmms())
    server.ending(writer)
    server.restore(writer).raise_for_status()
    sh(connect(writer), "echo again >>/data/file")
    writer.kill()
    assert volume.read_file("/file") == "early\nagain\n"


def test_a_writer_that_is_lost_with_its_storage_says_so_and_frees_its_volume(server):
    volume = new_volume(server, "data")
    volume.write_file("/file", "old")
    writer = create_with(server, DATA)
    sh(writer, "echo new >/data/file; sync")
    server.kill_storage_and_holder()
    ending = server.ending(writer)
    assert (mounts_in(ending), ending["sound"]) == ({"/data": "lost"}, False)
    wait_for("storage", lambda: server.api.get("/volumecontent/data/path?path=/").is_success)
    assert sh(create_with(server, DATA), "cat /data/file") == "old"


def test_collection_frees_a_deleted_volume_and_nothing_else(server):
    sums = {}
    for name in ["kept", "deleted"]:
        new_volume(server, name)
        writer = create_with(server, (name, "/data"))
        sums[name] = write_random(writer, "/data/file", 8)
        writer.kill()
    stored = lambda: server.collect() and sum(server.blobs().values())
    before = stored()
    server.api.delete("/volumes/deleted").raise_for_status()
    settle(lambda: before - stored() > 8 * MIB)
    assert 8 * MIB < before - stored() < 12 * MIB
    assert sh(create_with(server, ("kept", "/data")), "cksum </data/file") == sums["kept"]
