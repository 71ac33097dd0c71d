"""What outlasts a server."""

import os
import signal

import pytest

from harness import PATIENCE, host, wait_for
from harness.guest import ask, connect, create, fork, start, start_keeper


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
