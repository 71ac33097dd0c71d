"""A paused sandbox's VM stays while nobody needs its room, and nobody can tell."""

import pytest

from harness import wait_for
from harness.guest import ask, connect, create, sh, snapshot, start_keeper
from harness.guest_memory import vmm_of
from harness.world import HOST, PORT, PUBLIC, greetings

SETTINGS = "[pool]\nmax_lingering = 2"


@pytest.fixture(scope="module", autouse=True)
def _lingering(running_server):
    with running_server[0].configured(SETTINGS):
        yield


def pause_and_await(server, sandbox, vmms):
    sandbox.pause()
    wait_for("the right VMs to be left", lambda: set(server.vmms()) == set(vmms))


def test_a_resume_wakes_the_same_vm_and_the_oldest_makes_room(server):
    sandboxes = [create() for _ in range(3)]
    vmms = [vmm_of(server, it) for it in sandboxes]
    for number, sandbox in enumerate(sandboxes):
        keeper = start_keeper(sandbox)
        ask(sandbox, f"(number := {number})")
        # A process that still runs might be about to set a timer.
        sh(sandbox, f"until grep -q accept /proc/{keeper}/wchan; do :; done")
        pause_and_await(server, sandbox, vmms[1:] if number == 2 else vmms)

    assert [ask(connect(it), "number") for it in sandboxes] == ["0", "1", "2"]
    assert [vmm_of(server, it) in vmms for it in sandboxes] == [False, True, True]
    assert all(server.detail(it)["sound"] for it in sandboxes)


def test_what_a_woken_vm_wrote_is_in_its_next_snapshot_and_the_next_server_has_it(server):
    sandbox = create()
    for turn in "abc":
        sh(sandbox, f"echo -n {turn} | tee -a /dev/shm/note >>note; sync")
        sandbox.pause()
        connect(sandbox)
    server.end()
    server.start()
    sandbox.pause()
    server.end()
    server.start()
    assert not server.vmms()
    assert sh(connect(sandbox), "cat /dev/shm/note note") == "abcabc"


@pytest.mark.parametrize("event", ["kill", "rollback"])
def test_a_vm_goes_with_the_state_that_it_has(server, event):
    snapshot(sandbox := create(), "before")
    sandbox.files.write("later", "")
    pause_and_await(server, sandbox, server.vmms())
    if event == "kill":
        sandbox.kill()
    else:
        rollback = f"/sandboxes/{sandbox.sandbox_id}/rollback"
        server.api.post(rollback, json={"snapshotID": "before"}).raise_for_status()
    wait_for("its VM to go", lambda: not server.vmms())
    assert event == "kill" or not connect(sandbox).files.exists("later")


SERVER_WITH_A_TIMER = """python3 -Sc '
import socket, time
with socket.create_server(("", 7000)):
    time.sleep(86400)'"""


@pytest.mark.parametrize(
    ("script", "timeout"),
    [("sleep 1d", 0), ("mkfifo f; cat f", 3600), (SERVER_WITH_A_TIMER, 0)],
    ids=["a job's", "a command's limit", "a server's"],
)
def test_a_guest_whose_timers_would_run_on_does_not_linger(server, script, timeout):
    sandbox = create()
    sandbox.commands.run(script, background=True, timeout=timeout).disconnect()
    wait_for("the proxy to hang up", lambda: not server.metrics()["aenv_proxy_connections"])
    pause_and_await(server, sandbox, [])


@pytest.mark.usefixtures("world")
def test_a_woken_vm_has_the_network_policy_that_was_set_while_it_lingered(server):
    sandbox = create()
    vmm = vmm_of(server, sandbox)
    for policy, greeting in [({"denyOut": ["0.0.0.0/0"]}, "refused"), ({}, f"hello {HOST}")]:
        sandbox.pause()
        server.api.put(f"/sandboxes/{sandbox.sandbox_id}/network", json=policy).raise_for_status()
        assert greetings(connect(sandbox), [f"{PUBLIC}/{PORT}"]) == [greeting]
    assert vmm_of(server, sandbox) == vmm
