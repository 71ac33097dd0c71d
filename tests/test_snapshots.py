"""Named snapshots, and all that outlasts a server."""

import json
import os
import signal
import subprocess

import pytest
from e2b import Sandbox, SandboxException

from harness import PATIENCE, host, wait_for
from harness.guest import ask, connect, create, fork, sh, start, start_keeper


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


def test_stop_leaves_nothing_running_and_the_next_server_has_everything(server):
    sandbox = create(metadata={"kept": "yes"})
    start_keeper(sandbox)
    ask(sandbox, "(secret := 'in memory')")
    snapshot = sandbox.create_snapshot().snapshot_id
    (paused,) = fork(sandbox, 1)
    paused.pause()

    server.stop()
    left = {kind: things for kind, things in server.holdings().items() if things}
    assert set(left) == {"store", "repository"}, left
    base_builds = server.log.read_text().count("building the template")
    server.start()

    assert server.log.read_text().count("building the template") == base_builds
    assert [server.state_of(each) for each in [sandbox, paused]] == ["paused", "paused"]
    assert sandbox.get_info().metadata == {"kept": "yes"}
    for survivor in [connect(sandbox), connect(paused), create(snapshot)]:
        assert ask(survivor, "secret") == "in memory"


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


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_running_sandboxes_outlive_their_server(server, how):
    sandbox, paused = create(), create()
    paused.pause()
    start_keeper(sandbox)
    sandbox.create_snapshot()
    ask(sandbox, "(secret := 'after the snapshot')")
    job = start(sandbox, "until [ -e go ]; do sleep 0.2; done; exit 3")
    vmms = server.vmms()

    assert server.end(how) == {signal.SIGTERM: 0, signal.SIGKILL: -9}[how]
    server.start()

    assert server.vmms() == vmms
    assert [server.state_of(each) for each in [sandbox, paused]] == ["running", "paused"]
    assert job.pid in [process.pid for process in sandbox.commands.list()]
    assert ask(fork(sandbox, 1)[0], "secret") == "after the snapshot"
    sandbox.set_timeout(0)
    wait_for("its deadline to be kept", lambda: server.state_of(sandbox) == "paused")


def test_a_second_server_on_the_same_home_is_refused(server):
    command = server.command("serve", "--listen=127.0.0.1:0")
    second = subprocess.run(command, check=False, capture_output=True, text=True, timeout=PATIENCE)
    assert second.returncode == 1
    assert f"in use by another server (pid {server.process.pid})" in second.stderr


def test_a_server_whose_storage_dies_says_so_and_the_next_has_what_was_paused(server):
    paused, running = create(), create()
    paused.files.write("note", "durable")
    paused.pause()
    wait_for("its slot to go", lambda: len(list((server.home / "slots").iterdir())) == 1)
    run_dir = str(server.home / "run")
    (storage,) = [pid for pid, (words, _) in host.processes().items() if run_dir in words]
    if server.disk_export == "ublk":
        running.kill()
        wait_for("its device to go", lambda: not host.ublk_devices())

    os.kill(storage, signal.SIGKILL)

    assert server.process.wait(PATIENCE) == 1
    assert "the storage process died" in server.log.read_text()
    server.start()
    assert server.state_of(running) is None
    assert connect(paused).files.read("note") == "durable"
