"""The rows that are times."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from time import sleep

from bench.bare import copy_disk
from bench.rig import NO_SPARES, warm
from bench.sampling import await_calm, interleave, row, timed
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


def create(rig):
    baseline = bare_restores(rig)
    before = rig.server.metrics()
    samples = interleave(rig.samples(40), lambda: time_create(rig), baseline)
    used = rig.server.metrics() - before
    hits, misses = (used[f'aenv_pool_requests_total{{outcome="{it}"}}'] for it in ["hit", "miss"])
    return row("ms", *samples, hit_rate=round(hits / (hits + misses), 2))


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


def resume(rig):
    samples = interleave(rig.samples(30), lambda: time_first_resume(rig), bare_restores(rig))
    return row("ms", *samples)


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

    return row("ms", *interleave(rig.samples(4), ours, baseline))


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
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda _: rig.create().do("pause"), range(1000)))
        list(pool.map(lambda _: rig.create(), range(100)))
    await_calm()
    full = creates(40)
    rig.clear()
    return row("ms", full, empty + creates(20))
