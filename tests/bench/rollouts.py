"""Whole rollouts: each edits a repository, runs its tests, and waits for a model in between."""

import os
import shutil
import time

from bench.bare import copy_disk
from bench.latency import restore
from bench.memory import cached, stored_files
from bench.rig import warm
from bench.sampling import interleave, row, timed
from harness import MIB, host, wait_for
from harness.guest import each

THINKING_SECONDS = 2
TESTS = "cd project && python3 -m unittest -q 2>&1"
STEPS = [
    f"! ({TESTS})",
    "cd project && sed -i 's/a - b/a + b/' lib.py && git diff --stat",
    f"{TESTS} && git commit -qam Fix",
]


def image(number):
    """A repository with one bug, and 32 MiB of files that no other image has."""
    return f"""git init -q project && cd project && head -c 32M /dev/urandom >.git/data &&
        echo 'def add(a, b): return a - b' >lib.py &&
        printf '%s\\n' 'import unittest, lib' 'class Test(unittest.TestCase):' \\
            '  def test(self): self.assertEqual(lib.add({number}, 2), {number + 2})' >test_lib.py &&
        git config user.name agent && git config user.email agent@localhost &&
        git add . && git commit -qm Start && cd && {STEPS[0]} && rm -r project/__pycache__"""


def play(guest):
    for step in STEPS:
        time.sleep(THINKING_SECONDS)
        guest.sh(step)


def on_disk(paths):
    return sum(path.stat().st_blocks * 512 for path in paths)


def rollouts(rig):
    """What each holds, in private memory and in files of its own, is measured when all are done."""
    images, rollouts_each = rig.scaled(4, in_lab=1), rig.scaled(8, in_lab=4)
    templates = [rig.template(f"image-{n}", image(n)) for n in range(images)] * rollouts_each
    snapshots = [rig.bare_template(image(n)) for n in range(images)] * rollouts_each
    costs = {}

    def per_minute(milliseconds):
        return len(templates) / milliseconds * 60_000

    def note_costs(side, pids, files):
        memory = sum(map(host.private_bytes, pids)) + sum(cached(files).values())
        costs[f"{side}_memory_mib"] = round(memory / len(templates) / MIB)
        costs[f"{side}_disk_mib"] = round(on_disk(files) / len(templates) / MIB, 1)

    def our_rollout(template):
        play((sandbox := rig.create(template)).envd)
        return sandbox

    def end(sandboxes):
        cleared = 'aenv_step_seconds_count{step="clear"}'
        goal = rig.server.metrics()[cleared] + len(sandboxes)
        each(lambda it: it.kill(), sandboxes)
        wait_for("their slots to go", lambda: rig.server.metrics()[cleared] >= goal)

    def ours():
        before = set(stored_files(rig))
        running, sandboxes = timed(each, our_rollout, templates)
        pids = [*rig.server.vmms(), rig.server.worker(), rig.server.storage()]
        note_costs("ours", pids, set(stored_files(rig)) - before)
        return per_minute(running + timed(end, sandboxes)[0])

    def bare_rollout(pair):
        vm, snapshot = pair
        copy_disk(snapshot / "disk", vm.folder / "disk")
        play(restore(vm, snapshot).envd)

    def baseline():
        vms = [rig.bare_vm(network) for network in range(len(snapshots))]
        for snapshot in snapshots[:images]:
            warm(snapshot)
        running, _ = timed(each, bare_rollout, list(zip(vms, snapshots, strict=True)))
        note_costs("baseline", [vm.process.pid for vm in vms], [vm.folder / "disk" for vm in vms])
        ending, _ = timed(each, lambda vm: vm.remove(), vms)
        os.sync()
        return per_minute(running + ending)

    samples = interleave(rig.samples(2), ours, baseline, warm_up=0)
    for snapshot in snapshots[:images]:
        shutil.rmtree(snapshot)
    return row("/min", *samples, **costs)
