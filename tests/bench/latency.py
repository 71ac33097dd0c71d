"""The rows that are times."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from time import sleep

from bench.bare import Network, copy_disk
from bench.envd import Envd
from bench.rig import LINGERING, MOUNT_RAM, NO_SPARES, warm
from bench.sampling import NotMeasurableError, await_calm, interleave, row, timed
from harness import wait_for
from harness.guest import each

SMALL_CHANGE = "head -c 64K /dev/urandom | tee /dev/shm/change >change; sync"
CHANGE_16_MIB = "head -c 16M /dev/urandom >/dev/shm/change"


def restore(vm, snapshot, **options):
    vm.restore(snapshot, **options)
    vm.envd.ping()
    return vm


def bare_restores(rig):
    """The disk is copied once, and outside the time."""
    snapshot, disk = rig.bare_base, rig.bare_vm().folder / "disk"
    copy_disk(snapshot / "disk", disk)
    os.sync()

    def sample():
        vm = rig.bare_vm()
        (vm.folder / "disk").symlink_to(disk)
        warm(snapshot)
        time, _ = timed(restore, vm, snapshot)
        vm.remove()
        return time

    return sample


def time_create(rig, wait=await_calm):
    time, sandbox = timed(rig.create, wait=wait)
    sandbox.kill()
    return time


def with_hit_rate(rig, work):
    before = rig.server.metrics()
    result = work()
    used = rig.server.metrics() - before
    hits, misses = (used[f'aenv_pool_requests_total{{outcome="{it}"}}'] for it in ["hit", "miss"])
    return result, round(hits / (hits + misses), 2)


def create(rig):
    """The pool refills between two samples. Creates that follow each other at once outrun it."""
    count, baseline = rig.samples(40), bare_restores(rig)
    samples, hit_rate = with_hit_rate(
        rig, lambda: interleave(count, lambda: time_create(rig), baseline)
    )
    await_calm()
    rushed, rushed_rate = with_hit_rate(
        rig, lambda: [time_create(rig, lambda: None) for _ in range(count)]
    )
    notes = {"unpaced_ms": round(median(rushed)), "unpaced_hit_rate": rushed_rate}
    return row("ms", *samples, hit_rate=hit_rate, **notes)


def create_volume(rig):
    """Both without a spare. The volume has 10 GiB, and is mounted for writing."""
    rig.call("POST", "/volumes", {"name": "bench", "sizeMB": 10 << 10})

    def with_volume():
        mounts = [{"name": "bench", "path": "/data"}]
        time, sandbox = timed(lambda: rig.create(volumeMounts=mounts))
        sandbox.kill()
        return time

    with rig.server.configured(NO_SPARES):
        return row("ms", *interleave(rig.samples(30), with_volume, lambda: time_create(rig)))


def create_unpooled(rig):
    with rig.server.configured(NO_SPARES):
        return row("ms", *interleave(rig.samples(30), lambda: time_create(rig), bare_restores(rig)))


def time_resume(sandbox):
    """After one more generation."""
    sandbox.envd.sh(SMALL_CHANGE)
    sandbox.do("pause")
    return timed(sandbox.resume)[0]


def time_first_resume(rig):
    time = time_resume(sandbox := rig.create())
    sandbox.kill()
    return time


def time_committed_resumes(rig, count):
    def is_committed(sandbox):
        return rig.call("GET", f"/sandboxes/{sandbox.id}")["snapshotStage"] == "committed"

    sandboxes = [rig.create() for _ in range(count)]
    for sandbox in sandboxes:
        sandbox.envd.sh(SMALL_CHANGE)
        sandbox.do("pause")
    wait_for("their commits", lambda: all(map(is_committed, sandboxes)))
    return [timed(sandbox.resume)[0] for sandbox in sandboxes]


def resume(rig):
    """Of a pause that is still on the node, as an idle one always is."""
    samples = interleave(rig.samples(30), lambda: time_first_resume(rig), bare_restores(rig))
    committed = time_committed_resumes(rig, rig.samples(5))
    return row("ms", *samples, from_repository_ms=round(median(committed)))


def wake(rig):
    """The sandbox is paused for idleness, and the request alone wakes it."""

    def ours():
        sandbox.envd.sh(SMALL_CHANGE)
        wait_for("it to linger", lambda: rig.server.metrics()["aenv_pool_lingering"])
        return timed(sandbox.envd.ping)[0]

    with rig.server.configured(LINGERING):
        sandbox = rig.create(idleTimeout=1)
        made = row("ms", *interleave(rig.samples(20), ours, bare_restores(rig)))
        rig.clear()
    return made


def resume_large(rig):
    def after_writing(mib):
        sandbox = rig.create(template)
        sandbox.envd.sh(f"head -c {mib}M /dev/urandom >/dev/shm/own")
        time = time_resume(sandbox)
        sandbox.kill()
        return time

    template = rig.template("large", memory_mib=1024)
    sides = [lambda mib=mib: after_writing(mib) for mib in [256, 8]]
    return row("ms", *interleave(rig.samples(8), *sides, warm_up=0))


def execute(rig):
    """Both sides talk to the same guest."""
    sandbox = rig.create()
    (vmm,) = rig.vmms_in_use()
    network = Network.of(vmm)
    direct = Envd(network.dial, sandbox.envd.headers)
    sides = [lambda envd=envd: timed(envd.sh, "true")[0] for envd in [sandbox.envd, direct]]
    return row("ms", *interleave(rig.samples(40), *sides, warm_up=3))


def depth(rig):
    old = rig.create()
    for _ in range(98):
        old.envd.sh(SMALL_CHANGE)
        old.do("pause")
        old.resume()
    samples = interleave(rig.samples(20), lambda: time_resume(old), lambda: time_first_resume(rig))
    return row("ms", *samples)


def pause_beside(rig, load_options, save_options):
    template, snapshot = rig.template("large", memory_mib=1024), rig.bare_template(memory_mib=1024)

    def ours():
        sandbox = rig.create(template)
        sandbox.envd.sh(CHANGE_16_MIB)
        time, _ = timed(sandbox.do, "pause")
        sandbox.kill()
        return time

    def save_for_good(vm):
        vm.save(vm.folder, **save_options)
        for name in ["state", "memory", "disk", "."]:
            os.fsync(descriptor := os.open(vm.folder / name, os.O_RDONLY))
            os.close(descriptor)
        vm.kill()

    def baseline():
        vm = rig.bare_vm(memory_mib=1024)
        copy_disk(snapshot / "disk", vm.folder / "disk")
        os.sync()
        warm(snapshot)
        restore(vm, snapshot, **load_options).envd.sh(CHANGE_16_MIB)
        time, _ = timed(save_for_good, vm)
        vm.remove()
        return time

    made = row("ms", *interleave(rig.samples(5), ours, baseline))
    shutil.rmtree(snapshot)
    return made


def pause(rig):
    return pause_beside(rig, {}, {})


def pause_diff(rig):
    if rig.engine != "firecracker":
        raise NotMeasurableError("only Firecracker has a diff snapshot")
    return pause_beside(rig, {"track_dirty_pages": True}, {"snapshot_type": "Diff"})


def fork16(rig):
    """The baseline's snapshot exists already, and its disks are copied outside the time."""

    def fork(parent):
        children = parent.fork(16)
        each(lambda child: child.envd.ping(), children)
        return children

    def ours():
        parent = rig.create()
        parent.envd.sh(SMALL_CHANGE)
        time, children = timed(fork, parent)
        for sandbox in [parent, *children]:
            sandbox.kill()
        return time

    disks = [rig.new_folder() / "disk" for _ in range(16)]
    for disk in disks:
        copy_disk(rig.bare_base / "disk", disk)
    os.sync()

    def baseline():
        vms = [rig.bare_vm(network) for network in range(16)]
        for vm, disk in zip(vms, disks, strict=True):
            (vm.folder / "disk").symlink_to(disk)
        warm(rig.bare_base)
        time, _ = timed(each, lambda vm: restore(vm, rig.bare_base), vms)
        for vm in vms:
            vm.remove()
        return time

    made = row("ms", *interleave(rig.samples(6), ours, baseline))
    for disk in disks:
        disk.unlink()
    return made


def time_frozen(rig, script, verb, template="base", **body):
    """By the server's own clock, from the request that stops the vCPUs to the one that starts them."""
    sandbox = rig.create(template)
    sandbox.envd.sh(script)
    before = rig.server.metrics()
    made = sandbox.do(verb, **body)
    spent = rig.server.metrics() - before
    for child in made if verb == "fork" else []:
        rig.call("DELETE", f"/sandboxes/{child['sandbox']['sandboxID']}")
    sandbox.kill()
    await_calm()
    return sum(spent[f'aenv_step_seconds_sum{{step="{it}"}}'] for it in ["freeze", "thaw"]) * 1000


def freeze_disk(rig):
    def after_writing(mib):
        script = f"dd if=/dev/zero of=file bs=1M count={mib} oflag=direct"
        return lambda: time_frozen(rig, script, "snapshots", name="frozen")

    written = after_writing(rig.scaled(1024, in_lab=256))
    return row("ms", *interleave(rig.samples(6), written, after_writing(0)))


def freeze_dirty(rig):
    """A pause copies all of the memory during its freeze, as it has no guest to let run on."""
    template = rig.template("large", memory_mib=1024)
    script = f"{MOUNT_RAM} && head -c 512M /dev/urandom >/mnt/dirty"
    ours = lambda: time_frozen(rig, script, "fork", template, count=1)
    baseline = lambda: time_frozen(rig, script, "pause", template)
    return row("ms", *interleave(rig.samples(3), ours, baseline, warm_up=0))


def fresh_memory(rig):
    """Each guest has touched a little memory before, so that neither pays for loading its programs."""

    def first_write(envd):
        envd.sh(f"{MOUNT_RAM} && dd if=/dev/zero of=/mnt/first bs=1M count=1")
        return timed(envd.sh, "dd if=/dev/zero of=/mnt/fresh bs=1M count=256")[0]

    def ours():
        time = first_write((sandbox := rig.create(template)).envd)
        sandbox.kill()
        return time

    def baseline():
        time = first_write((vm := rig.boot_bare(memory_mib=1024)).envd)
        vm.remove()
        return time

    template = rig.template("large", memory_mib=1024)
    return row("ms", *interleave(rig.samples(5), ours, baseline, warm_up=0))


def freeze_fanout(rig):
    def forking(count):
        return lambda: time_frozen(rig, SMALL_CHANGE, "fork", count=count)

    return row("ms", *interleave(rig.samples(10), forking(16), forking(1)))


def scale(rig):
    """A node cannot be full and empty at once, so the baseline is taken before and after.

    A full one is never calm, and a spare VM that has waited longer answers more slowly. So both
    sides get one create a second.
    """

    def creates(count):
        return [time_create(rig, lambda: sleep(1)) for _ in range(rig.samples(count) + 2)][2:]

    empty = creates(20)
    with rig.server.configured(NO_SPARES), ThreadPoolExecutor(os.cpu_count()) as pool:
        unpooled_empty = creates(10)
        list(pool.map(lambda _: rig.create().do("pause"), range(rig.scaled(1000, in_lab=50))))
        list(pool.map(lambda _: rig.create(), range(rig.scaled(100, in_lab=10))))
        await_calm()
        unpooled = median(creates(10)) / median(unpooled_empty)
    await_calm()
    full = creates(40)
    rig.clear()
    return row("ms", full, empty + creates(20), unpooled_ratio=round(unpooled, 2))
