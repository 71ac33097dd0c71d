"""Chooses the rows, runs them, and prints them."""

import argparse
import json
import os
import platform
import signal
import sys
import tempfile
from pathlib import Path

from bench import disks, first_start, latency, memory, rollouts
from bench.rig import Rig
from bench.sampling import NotMeasurableError
from harness import host

# Each row's function, and the least and the most that its ratio should be.
ROWS = {
    "create": (latency.create, None, 0.3),
    "create_unpooled": (latency.create_unpooled, None, 1),
    "create_volume": (latency.create_volume, None, 1.5),
    "wake": (latency.wake, None, 0.25),
    "resume": (latency.resume, None, 1.1),
    "resume_large": (latency.resume_large, None, 1.25),
    "exec": (latency.execute, None, 1.1),
    "pause": (latency.pause, None, 0.1),
    "pause_diff": (latency.pause_diff, None, 1.2),
    "pause_bytes": (memory.pause_bytes, None, 1.2),
    "freeze_disk": (latency.freeze_disk, None, 1.5),
    "freeze_dirty": (latency.freeze_dirty, None, 0.1),
    "fork16": (latency.fork16, None, 1),
    "freeze_fanout": (latency.freeze_fanout, None, 1.2),
    "depth": (latency.depth, None, 1.2),
    "scale": (latency.scale, None, 1.2),
    "disk_read": (disks.disk_read, 1.5, None),
    "disk_write": (disks.disk_write, 5, None),
    "guest_write": (disks.guest_write, None, None),
    "shared_cache": (memory.shared_cache, None, 1.5),
    "shared_volume": (memory.shared_volume, None, 1.5),
    "overcommit": (memory.overcommit, 10, None),
    "overcommit_resumed": (memory.overcommit_resumed, 10, None),
    "overcommit_cycled": (memory.overcommit_cycled, 0.85, None),
    "overcommit_tree": (memory.overcommit_tree, 0.8, None),
    "warm_files": (memory.warm_files, None, 1.5),
    "fresh_memory": (latency.fresh_memory, None, 1.1),
    "first_start": (first_start.first_start, None, 0.5),
    "reclaim": (memory.reclaim, 0.9, None),
    "rollouts": (rollouts.rollouts, 0.95, None),
}
# In the lab one emulated CPU does the server's work and the guest's, so these rows are allowed more.
MOST_IN_THE_LAB = {"create_unpooled": 1.1, "resume": 1.6, "fork16": 1.2}
# What others have published, from large hosts with KVM.
PUBLISHED = {
    "create": "CubeSandbox: 41 ms",
    "resume": "AgentENV: under 50 ms",
    "pause": "AgentENV: under 100 ms",
    "fork16": "CubeSandbox: 458 ms for 100 clones",
    "overcommit": "AgentENV: 9.6 times",
}


def parse():
    parser = argparse.ArgumentParser(prog="cargo xtask bench", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--samples", type=int, default=1000, help="the most for any row")
    for flag, kinds in {
        "--engine": ["qemu", "firecracker"],
        "--disk-export": ["fuse", "ublk"],
    }.items():
        parser.add_argument(flag, choices=["auto", *kinds], default="auto", help="the server's")
    parser.add_argument("--in-lab", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--folder", default="/var/tmp", help="on the filesystem to be measured")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; there are {', '.join(ROWS)}")
    if options.samples < 1:
        parser.error("--samples must be at least 1")
    if not Path(options.folder).is_dir():
        parser.error(f"--folder {options.folder!r} is not a folder")
    return options


def describe(rig):
    cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / (1 << 30)
    engine = f"{rig.engine} {rig.node['engineVersion']} ({'KVM' if rig.has_kvm else 'emulated'})"
    machine = f"{os.cpu_count()} x {cpu}, {gib:.0f} GiB, Linux {platform.release()}"
    return f"{machine}; {engine}, {rig.node['diskExport']['name']}"


def line(name, row, has_kvm, is_lab):
    _, least, most = ROWS[name]
    most = MOST_IN_THE_LAB.get(name, most) if is_lab else most
    holds = (least or 0) <= row["ratio"] <= (most or row["ratio"])
    target = f">= {least}" if least else f"<= {most}" if most else ""
    sides = [
        f"{row[side]:>10.1f} {row[f'{side}_p99']:>10.1f} {row[f'{side}_samples']:>4}"
        for side in ["ours", "baseline"]
    ]
    notes = [f"{key} {value}" for key, value in row["notes"].items()]
    notes += [PUBLISHED[name]] if has_kvm and name in PUBLISHED else []
    verdict = f"{row['ratio']:>7.2f} {target:<7}{'' if holds else 'MISSED':<7}"
    return f"{name:<19}{row['unit']:<7}{sides[0]} {sides[1]} {verdict}{'; '.join(notes)}"


def main():
    options, rows = parse(), {}
    table = sys.stderr if options.json else sys.stdout
    # Servers and VMs outlive their parent, so it has to get to its clean-up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    host.isolate()
    with (
        tempfile.TemporaryDirectory(prefix="aenv-bench-", dir=options.folder) as folder,
        Rig(Path(folder), options) as rig,
    ):
        sides = [f"{side:>10} {'p99':>10} {'n':>4}" for side in ["ours p50", "baseline"]]
        print(f"{describe(rig)}\n{'':<26}{' '.join(sides)} {'ratio':>7} target", file=table)
        table.flush()
        for name in options.rows or ROWS:
            try:
                rows[name] = ROWS[name][0](rig) | {"host": describe(rig)}
                text = line(name, rows[name], rig.has_kvm, options.in_lab)
            except NotMeasurableError as reason:
                text = f"{name:<19}not measured: {reason}"
            print(text, file=table, flush=True)
            rig.clear()
    if options.json:
        print(json.dumps(rows, indent=2))


main()
