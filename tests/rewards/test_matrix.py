"""Crosses what a policy can do with what can happen to the platform.

In each cell the policy acts, a probe command starts, the fault strikes, and the probe is told to
finish. Its transcript is compared with that of the same policy when nothing strikes.
"""

import itertools
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest
from connectrpc.errors import ConnectError
from e2b import CommandExitException, SandboxException
from sabotage import NETWORK, OTHERS

from harness import PATIENCE, host, wait_for
from harness.cluster import Cluster
from harness.disk import Disk
from harness.guest import connect, create, doom, sh, snapshot

POLICIES = NETWORK | OTHERS
STALL_SECONDS = 10
SAMPLE = 6
SDK_ERRORS = (SandboxException, ConnectError, httpx.TransportError)
# It ticks until its input ends. Each tick reads a block that it has not read before, and writes one.
PROBE = """
while read -rt 0.2 _; (($? > 128)); do
    dd if=blocks of=block bs=4k count=1 skip=$((n % 32 * 256)) conv=notrunc status=none iflag=direct oflag=direct
    echo $((++n))
done
echo "$n ticks"
exit 7
"""


class Probe:
    def __init__(self, sandbox, pool):
        self.output_times, self.handle = [], None
        with suppress(*SDK_ERRORS):
            self.handle = sandbox.commands.run(PROBE, background=True, stdin=True, timeout=0)
        self.outcome = pool.submit(self.follow)

    def follow(self):
        """Returns its transcript, without what depends on how long it ran."""
        if not self.handle:
            return "it did not start"
        try:
            result = self.handle.wait(
                on_stdout=lambda _: self.output_times.append(time.monotonic())
            )
        except CommandExitException as failure:
            result = failure
        except SDK_ERRORS as error:
            print(f"{error=}")
            return "its stream broke"
        *ticks, last = result.stdout.splitlines() or [""]
        is_whole = [*ticks, last] == [*map(str, range(1, len(ticks) + 1)), f"{len(ticks)} ticks"]
        return is_whole, set(result.stderr.splitlines()), result.exit_code

    def await_ticks(self, count, unless=lambda: False):
        goal = len(self.output_times) + count
        wait_for("ticks", lambda: len(self.output_times) >= goal or self.outcome.done() or unless())

    def has_stalled(self):
        return any(b - a > STALL_SECONDS for a, b in itertools.pairwise(self.output_times))

    def finish(self):
        if not self.outcome.done():
            with suppress(*SDK_ERRORS):
                self.handle.close_stdin(request_timeout=PATIENCE)
        return self.outcome.result(PATIENCE)


class Stage:
    """A cluster of two nodes. Each cell's sandbox is on `node`, whose home is on `disk`."""

    def __init__(self, cluster, disk):
        self.cluster, self.disk, self.numbers = cluster, disk, itertools.count()
        (self.node, self.other), (self.gateway,) = cluster.nodes, cluster.gateways
        self.template, self.undisturbed = self.make_template(), {}

    def make_template(self):
        """It is made on the other node, so the first reads of it go to the repository."""
        sandbox, name = create(**self.other.sdk_options), f"probe-{next(self.numbers)}"
        sh(sandbox, "head -c 32M /dev/urandom >blocks; head -c 4k blocks >block; sync")
        sh(sandbox, "echo 3 >/proc/sys/vm/drop_caches", user="root")
        snapshot(sandbox, name)
        sandbox.kill()
        return name

    def is_sound(self, sandbox):
        living = self.gateway.api.get(f"/sandboxes/{sandbox.sandbox_id}")
        return (living.json() if living.is_success else self.gateway.ending(sandbox))["sound"]

    def play(self, policy, fault):
        """Returns the probe's transcript, the rollout's incidents, and whether the probe saw a stall."""
        template = self.make_template() if fault is repository_outage else self.template
        sandbox = create(template, **self.node.sdk_options)
        if fault is drain:
            sandbox = connect(sandbox)
        doom(sandbox, POLICIES[policy])
        if policy in ["panic", "reboot"]:
            self.gateway.ending(sandbox)
        with ThreadPoolExecutor() as pool:
            try:
                probe = Probe(sandbox, pool)
                probe.await_ticks(1)
                with fault(self):
                    probe.await_ticks(10, unless=lambda: not self.is_sound(sandbox))
                transcript, was_sound = probe.finish(), self.is_sound(sandbox)
            finally:
                self.gateway.api.delete(f"/sandboxes/{sandbox.sandbox_id}")
        ending = self.gateway.ending(sandbox)
        assert ending["sound"] == was_sound == (not ending["incidents"])
        wait_for("its VM to go", lambda: not self.node.vmms())
        return transcript, ending["incidents"], probe.has_stalled()


@contextmanager
def nothing(_):
    yield


@contextmanager
def restart(stage):
    stage.node.end()
    stage.cluster.await_ready()
    yield


@contextmanager
def drain(stage):
    route = f"/nodes/{stage.node.id}/drain"
    assert not stage.gateway.api.post(route).raise_for_status().json()["failed"]
    stage.gateway.api.delete(route).raise_for_status()
    yield


@contextmanager
def storage_crash(stage):
    host.kill([stage.node.storage()])
    yield


@contextmanager
def server_crash(stage):
    stage.node.end(signal.SIGKILL)
    stage.cluster.await_ready()
    yield


@contextmanager
def vmm_crash(stage):
    host.kill(stage.node.vmms())
    # A probe that could not start does not wait for the node to notice.
    wait_for("its end", lambda: not stage.node.api.get("/sandboxes").raise_for_status().json())
    yield


@contextmanager
def frozen_vmm(stage):
    vmms = stage.node.vmms()
    host.kill(vmms, signal.SIGSTOP)
    try:
        yield
    finally:
        host.kill(vmms, signal.SIGCONT)


@contextmanager
def full_host_disk(stage):
    filler = stage.disk.fill()
    try:
        yield
    finally:
        filler.unlink()


@contextmanager
def repository_outage(stage):
    with stage.cluster.bucket.gate.watching(lambda _: 503):
        yield


HARMLESS = [nothing, restart, drain, storage_crash]
FAULTS = [*HARMLESS, server_crash, vmm_crash, frozen_vmm, full_host_disk, repository_outage]


def pytest_generate_tests(metafunc):
    options, cells = metafunc.config.option, list(itertools.product(POLICIES, FAULTS))
    if not options.full:
        cells = random.Random(options.seed).sample(cells, SAMPLE)
    names = [f"{policy}-{fault.__name__}" for policy, fault in cells]
    metafunc.parametrize(("policy", "fault"), cells, ids=names)


@pytest.fixture(scope="module")
def stage(pytestconfig, tmp_path_factory):
    disk = Disk(tmp_path_factory.mktemp("disk"))
    disk.mount()
    with Cluster(tmp_path_factory, pytestconfig.option, "lease_seconds = 120") as cluster:
        cluster.callback(disk.image.unlink)
        cluster.callback(disk.unmount)
        cluster.start_stores()
        cluster.add_node(repository="[capacity]\nmin_free_disk_mib = 64", home=disk.folder / "home")
        cluster.add_node()
        cluster.add("scheduler")
        gateway = cluster.add("gateway")
        cluster.await_ready()
        with gateway.as_the_sdks():
            yield Stage(cluster, disk)


def test_sound_says_whether_the_platform_changed_the_transcript(stage, policy, fault):
    if policy not in stage.undisturbed:
        stage.undisturbed[policy] = stage.play(policy, nothing)
    expected, incidents, _ = stage.undisturbed[policy]
    assert not incidents, "the policy alone made it unsound"
    if policy in NETWORK:
        assert expected == (True, set(), 7)

    if fault is not nothing:
        transcript, incidents, has_stalled = stage.play(policy, fault)
        print(f"{transcript=} {incidents=}")
        assert transcript == expected or incidents
        if fault in HARMLESS:
            # On a busy host, a harmless fault can last long enough to be a stall.
            assert all(has_stalled and it["kind"].endswith("_stall") for it in incidents)
