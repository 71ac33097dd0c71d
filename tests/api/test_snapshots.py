"""Named snapshots."""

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
