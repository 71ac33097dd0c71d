"""Random I/O on an export of 16 layers with no guest in between, and a guest's own writes."""

import json
import mmap
import os
import random
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

from bench.bare import copy_disk
from bench.latency import restore
from bench.rig import NO_POOL
from bench.sampling import await_calm, interleave, row, timed
from harness import MIB, host, wait_for

LAYERS, BLOCK = 16, 64 << 10
# A part of the disk that the guest's files are far from.
DISK, START, LENGTH = 16 << 30, 12 << 30, 512 * MIB


def write_layer(path, number):
    """The first fills the part, and each other replaces a random sixteenth of it."""
    chance, buffer = random.Random(number), mmap.mmap(-1, BLOCK)
    places = range(START, START + LENGTH, BLOCK)
    descriptor = os.open(path, os.O_WRONLY)
    for place in chance.sample(places, len(places) // LAYERS) if number else places:
        buffer[:] = chance.randbytes(BLOCK)
        os.pwrite(descriptor, buffer, place)
    os.fsync(descriptor)
    os.close(descriptor)


def export_of(rig):
    """That of the only sandbox."""
    wait_for("other VMs to go", lambda: len(rig.server.vmms()) == 1)
    ((vmm, slot),) = rig.server.vmms().items()
    if (file := rig.server.home / "run/exports" / slot.name).exists():
        return file
    if rig.engine == "firecracker":
        return Path(f"/proc/{vmm}/root/disk")
    return next(Path(it) for it in host.open_files_of(vmm) if it.startswith("/dev/ublkb"))


@contextmanager
def qcow2_export(top, aio):
    """The layers are cached, as ours are, and so is the top one's whole index."""
    mount = top.with_name("export")
    mount.touch()
    chain = None
    for layer in sorted(top.parent.glob("*.qcow2")):
        file = {"driver": "file", "filename": str(layer), "aio": aio}
        chain = {"driver": "qcow2", "file": file, "backing": chain}
    options = {**chain, "node-name": "top", "cache": {"no-flush": True}}
    export = f"fuse,id=it,node-name=top,writable=on,mountpoint={str(mount).replace(',', ',,')}"
    command = ["qemu-storage-daemon", "--blockdev", json.dumps(options), "--export", export]
    with subprocess.Popen(command) as daemon:
        try:
            wait_for("the export", lambda: daemon.poll() is not None or mount.stat().st_size)
            if daemon.poll() is not None:
                raise RuntimeError("qemu-storage-daemon ended")
            yield mount
        finally:
            daemon.send_signal(signal.SIGTERM)


def add_qcow2(folder, number):
    below = ["-b", f"{number - 1:02}.qcow2", "-F", "qcow2"] if number else []
    path = folder / f"{number:02}.qcow2"
    host.run("qemu-img", "create", "-q", "-f", "qcow2", *below, path, str(DISK))
    return path


def iops(path, pattern):
    job = f"--name=it --rw={pattern} --bs=4k --direct=1 --numjobs=4 --ioengine=psync"
    job += f" --offset={START} --size={LENGTH} --runtime=2 --time_based --randrepeat=0"
    name = str(path).replace(":", "\\:")
    await_calm()
    report = host.run(
        "fio", *job.split(), f"--filename={name}", "--group_reporting", "--output-format=json"
    )
    return json.loads(report)["jobs"][0][pattern.removeprefix("rand")]["iops"]


def read_through(path):
    with path.open("rb", buffering=0) as file:
        for place in range(START, START + LENGTH, MIB):
            os.pread(file.fileno(), MIB, place)


def compare(rig, pattern):
    """Each sample has a new, empty layer on top of the sixteen, whose data is in the page cache."""
    folder, sandbox = rig.new_folder(), rig.create()
    sandbox.do("snapshots", name="layers")
    depth = len(rig.server.manifest("layers:default")["disk"])
    for number in range(LAYERS):
        top = add_qcow2(folder, number)
        if number >= depth:
            with qcow2_export(top, "threads") as theirs:
                for path in [theirs, export_of(rig)]:
                    write_layer(path, number - depth)
            sandbox.do("snapshots", name="layers")
    if len(layers := rig.server.manifest("layers:default")["disk"]) != LAYERS:
        raise RuntimeError(f"our disk has {len(layers)} layers")
    sandbox.kill()

    def measure(path, is_written):
        if is_written:
            write_layer(path, 0)
        read_through(path)
        return iops(path, pattern)

    def ours(is_written=False):
        sandbox = rig.create("layers")
        sample = measure(export_of(rig), is_written)
        sandbox.kill()
        return sample

    def theirs(aio, is_written=False):
        with qcow2_export(add_qcow2(folder, LAYERS), aio) as path:
            return measure(path, is_written)

    aio = max(["threads", "io_uring"], key=theirs)
    made = row("IOPS", *interleave(rig.samples(5), ours, lambda: theirs(aio)), aio=aio)
    if pattern == "randwrite":
        # The first write to a part of a qcow2 layer copies 64 KiB, and later ones do not.
        made["notes"]["rewrite_ratio"] = round(ours(True) / theirs(aio, True), 2)
    host.run("rm", "-r", folder)
    return made


def disk_read(rig):
    with rig.server.configured(NO_POOL):
        return compare(rig, "randread")


def disk_write(rig):
    with rig.server.configured(NO_POOL):
        return compare(rig, "randwrite")


def guest_write(rig):
    """Sequential writes in a guest, against those in a bare one whose disk is a plain file."""
    mib = 256
    script = f"dd if=/dev/zero of=file bs=1M count={mib} oflag=direct"

    def speed_of(guest):
        milliseconds, _ = timed(guest.envd.sh, script)
        guest.kill()
        return mib * 1000 / milliseconds

    def baseline():
        copy_disk(rig.bare_base / "disk", (vm := rig.bare_vm()).folder / "disk")
        restore(vm, rig.bare_base)
        return speed_of(vm)

    return row("MiB/s", *interleave(rig.samples(5), lambda: speed_of(rig.create()), baseline))
