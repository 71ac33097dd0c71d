"""Named snapshots and the repository."""

import json

import pytest
from e2b import Sandbox, SandboxException

from harness.guest import ask, connect, create, sh, start_keeper


def test_a_snapshot_is_the_instant_it_was_taken_and_outlives_its_sandbox(server):
    source = create(envs={"KEPT": "source", "REPLACED": "source"})
    start_keeper(source)
    ask(source, "(step := 1)")
    snapshot = source.create_snapshot(name="task:v1.0")
    assert snapshot.snapshot_id == "task:v1.0"
    assert ask(source, "(step := 2)") == "2"
    assert [found.snapshot_id for found in source.list_snapshots().next_items()] == ["task:v1.0"]
    source.kill()

    copy = create("task:v1.0", envs={"REPLACED": "copy"})
    assert ask(copy, "step") == "1"
    assert sh(copy, "echo $KEPT $REPLACED") == "source copy"

    assert Sandbox.delete_snapshot("task:v1.0")
    assert not Sandbox.delete_snapshot("task:v1.0")
    with pytest.raises(SandboxException, match="does not exist"):
        create("task:v1.0")
    copy.pause()
    assert ask(connect(copy), "step") == "1", "deleting a snapshot harms nothing that came of it"


def test_a_long_history_of_captures_keeps_every_change_in_few_layers(server):
    sandbox = create()
    for generation in range(40):
        sh(sandbox, f"echo {generation} | dd of=/home/user/{generation} conv=fsync")
        sandbox.create_snapshot(name="history")

    manifests = [json.loads(path.read_text()) for path in server.files("repository/snapshots")]
    assert len(manifests) == 2, "a name that moves frees what it referred to"
    assert max(len(manifest[stack]) for manifest in manifests for stack in ["disk", "memory"]) <= 32
    for reader in [sandbox, create("history")]:
        from_disk = "echo 3 > /proc/sys/vm/drop_caches; cat /home/user/{0..39}"
        assert sh(reader, from_disk, user="root").split() == [str(n) for n in range(40)]


def test_a_snapshot_is_restored_from_the_repository_alone(server):
    sandbox = create()
    sandbox.files.write("note", "committed")
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.kill()
    server.stop()
    for path in server.files("store"):
        path.unlink()
    server.start()
    assert create(snapshot).files.read("note") == "committed"
    assert create().is_running()
