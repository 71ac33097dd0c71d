"""A sandbox's life, through the newest Python SDK."""

from datetime import UTC, datetime, timedelta

import httpx
import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
)

from harness import MIB, PATIENCE, wait_for
from harness.guest import connect, create, fork, sh, start

# One is on the disk, the other only in memory.
LEAVE_TRACES = "echo disk > ~/trace; echo memory > /dev/shm/trace"
FIND_TRACES = "echo $(cat ~/trace /dev/shm/trace)"


def listed(order=None, **query):
    pages = Sandbox.list(SandboxQuery(**query), limit=2, order=order)
    found = []
    while pages.has_next:
        page = pages.next_items()
        assert len(page) <= 2
        found += [info.sandbox_id for info in page]
    return found


def test_a_sandbox_is_described_measured_paused_resumed_and_killed(server):
    sandbox = create(metadata={"team": "a"}, idempotency_key="python")
    assert create(metadata={"team": "a"}, idempotency_key="python").sandbox_id == sandbox.sandbox_id
    with pytest.raises(SandboxException, match=r"(?i)idempotency"):
        create(metadata={"team": "b"}, idempotency_key="python")
    info = sandbox.get_info()
    assert (info.state, info.metadata) == (SandboxState.RUNNING, {"team": "a"})
    assert (info.name, info.cpu_count, info.memory_mb) == ("base", 1, 512)
    assert info.envd_version == "0.6.4"

    before = datetime.now(UTC).replace(microsecond=0)
    sandbox.set_timeout(2000)
    set_at = sandbox.get_info().end_at - timedelta(seconds=2000)
    assert before <= set_at <= datetime.now(UTC)

    sample = wait_for("a sample", sandbox.get_metrics)[-1]
    assert sample.cpu_count == 1 and 0 <= sample.cpu_used_pct <= 100
    assert 0 < sample.mem_used < sample.mem_total <= 512 * MIB
    assert 0 < sample.disk_used < sample.disk_total
    assert sandbox.get_metrics(end=info.started_at - timedelta(hours=1)) == []

    sh(sandbox, LEAVE_TRACES)
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    assert sandbox.get_info().state == SandboxState.PAUSED
    sandbox.connect()
    assert sh(sandbox, FIND_TRACES) == "disk memory"

    running = start(sandbox, "sleep infinity")
    assert (sandbox.kill(), sandbox.kill(), sandbox.is_running()) == (True, False, False)
    for call in [running.wait, lambda: sh(sandbox, "true"), lambda: sandbox.files.exists("/")]:
        with pytest.raises(SandboxNotRunningException):
            call()
    for call in [sandbox.get_info, sandbox.connect, sandbox.pause, sandbox.create_snapshot]:
        with pytest.raises(SandboxNotFoundException):
            call()
    with pytest.raises(AuthenticationException):
        create(api_key="e2b_" + "0" * 40)


def test_sandboxes_are_listed_by_filter_and_in_pages(server):
    awkward = {"a b&c": "d=e %25 + ż"}
    first = create(metadata=awkward)
    first.pause()
    second, third = create(metadata={**awkward, "more": "yes"}), create()
    ids = [sandbox.sandbox_id for sandbox in [first, second, third]]
    assert (listed(), listed("asc")) == (ids[::-1], ids)
    assert listed("asc", metadata=awkward) == ids[:2]
    assert listed(metadata=awkward, state=[SandboxState.RUNNING]) == [ids[1]]
    assert listed(state=[SandboxState.PAUSED]) == [ids[0]]
    assert listed("asc", started_after=second.get_info().started_at) == ids[1:]
    assert (listed("asc", template="base"), listed(template="other")) == (ids, [])


def test_at_its_deadline_a_sandbox_is_killed_or_paused_until_traffic_comes(server):
    killed = create(timeout=1, lifecycle={"on_timeout": "kill"})
    paused = create(timeout=1, lifecycle={"on_timeout": "pause", "auto_resume": True})
    expected = [None, "paused"]
    wait_for("the deadlines", lambda: [*map(server.state_of, [killed, paused])] == expected)
    assert sh(paused, "echo awake") == "awake"
    assert paused.get_info().lifecycle["auto_resume"]


def test_forks_and_snapshots_start_from_their_source_and_go_their_own_way(server):
    source = create()
    sh(source, LEAVE_TRACES)
    snapshot = source.create_snapshot(name="step")
    (child,) = fork(source, 1)
    sh(source, "rm ~/trace /dev/shm/trace")
    assert [sh(copy, FIND_TRACES) for copy in [child, create("step")]] == ["disk memory"] * 2
    assert source.list_snapshots().next_items() == [snapshot]
    assert child.list_snapshots().next_items() == []
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert not Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_a_filesystem_snapshot_boots_afresh_at_any_size(server):
    source = create()
    sh(source, LEAVE_TRACES)
    snapshot = source.create_snapshot(mode="filesystem")
    copy = create(snapshot.snapshot_id, cpu_count=2, memory_mb=640)
    assert sh(copy, f"{FIND_TRACES} $(nproc)") == "disk 2"
    assert (copy.get_info().cpu_count, copy.get_info().memory_mb) == (2, 640)
    assert sh(connect(source), FIND_TRACES) == "disk memory"


def test_get_host_reaches_a_server_on_loopback_with_the_traffic_token(server):
    sandbox = create(network={"allow_public_traffic": False})
    sandbox.files.write("site/index.html", "hello")
    site = start(sandbox, "python3 -u -m http.server 8000 --bind 127.0.0.1 --directory site")
    assert next(iter(site))[0].startswith("Serving")
    with httpx.Client(headers={"Host": sandbox.get_host(8000)}, timeout=PATIENCE) as browser:
        assert browser.get(server.url).status_code == 403
        token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
        assert browser.get(server.url, headers=token).text == "hello"
