"""The rows that are times."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from time import sleep

from bench.bare import copy_disk
from bench.rig import NO_SPARES, warm
from bench.sampling import await_calm, interleave, row, timed
from harness import wait_for
from harness.guest import each

SMALL_CHANGE = "head -c 64K /dev/urandom | tee /dev/shm/change >change; sync"
CHANGE_16_MIB = "head -c 16M /dev/urandom >/dev/shm/change"


def restore(vm, snapshot):
    vm.restore(snapshot)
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


def depth(rig):
    old = rig.create()
    for _ in range(98):
        old.envd.sh(SMALL_CHANGE)
        old.do("pause")
        old.resume()
    samples = interleave(rig.samples(20), lambda: time_resume(old), lambda: time_first_resume(rig))
    return row("ms", *samples)


def pause(rig):
    template, snapshot = rig.template("large", memory_mib=1024), rig.bare_template(memory_mib=1024)

    def ours():
        sandbox = rig.create(template)
        sandbox.envd.sh(CHANGE_16_MIB)
        time, _ = timed(sandbox.do, "pause")
        sandbox.kill()
        return time

    def save_for_good(vm):
        vm.save(vm.folder)
        for name in ["state", "memory", "disk", "."]:
            os.fsync(descriptor := os.open(vm.folder / name, os.O_RDONLY))
            os.close(descriptor)
        vm.kill()

    def baseline():
        vm = rig.bare_vm(memory_mib=1024)
        copy_disk(snapshot / "disk", vm.folder / "disk")
        os.sync()
        warm(snapshot)
        restore(vm, snapshot).envd.sh(CHANGE_16_MIB)
        time, _ = timed(save_for_good, vm)
        vm.remove()
        return time

    made = row("ms", *interleave(rig.samples(5), ours, baseline))
    shutil.rmtree(snapshot)
    return made


def fork16(rig):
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

    def bare_fork(parent, children):
        def start(child):
            copy_disk(parent.folder / "disk", child.folder / "disk")
            restore(child, parent.folder)

        parent.save(parent.folder)
        each(start, children)
        parent.thaw()

    def baseline():
        snapshot = rig.bare_base
        parent, *children = (rig.bare_vm(network) for network in range(17))
        copy_disk(snapshot / "disk", parent.folder / "disk")
        os.sync()
        warm(snapshot)
        restore(parent, snapshot).envd.sh(SMALL_CHANGE)
        time, _ = timed(bare_fork, parent, children)
        for vm in [parent, *children]:
            vm.remove()
        return time

    def restores_alone():
        """What the engine takes to start 16 guests, which no way of copying them can save."""
        vms = [rig.bare_vm(network) for network in range(16)]
        for vm in vms:
            copy_disk(rig.bare_base / "disk", vm.folder / "disk")
        os.sync()
        warm(rig.bare_base)
        return timed(each, lambda vm: restore(vm, rig.bare_base), vms)[0]

    samples = interleave(rig.samples(4), ours, baseline)
    return row("ms", *samples, bare_restores_alone_ms=round(restores_alone()))


def time_frozen(rig, script, verb, **body):
    """By the server's own clock, from the request that stops the vCPUs to the one that starts them."""
    sandbox = rig.create()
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

    return row("ms", *interleave(rig.samples(6), after_writing(1024), after_writing(0)))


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
        list(pool.map(lambda _: rig.create().do("pause"), range(1000)))
        list(pool.map(lambda _: rig.create(), range(100)))
        await_calm()
        unpooled = median(creates(10)) / median(unpooled_empty)
    await_calm()
    full = creates(40)
    rig.clear()
    return row("ms", full, empty + creates(20), unpooled_ratio=round(unpooled, 2))
