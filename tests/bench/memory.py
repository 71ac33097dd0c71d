"""The rows that are amounts of the host's memory.

Some hosts evict idle page cache by themselves. So what is cached is the most that any look found,
and a row fails if that is less than the data which the guests have just read.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2b import Template

from bench.latency import SMALL_CHANGE
from bench.rig import MOUNT_RAM, NO_POOL
from bench.sampling import row
from harness import MIB, host
from harness.host import meminfo

DATA_MIB = 256
# Holds random data, and at each connection reads every page of it.
HOLDER = f"""
import os, socket
data = os.urandom({DATA_MIB} << 20)
server = socket.create_server(("127.0.0.1", 7000))
if os.fork() == 0:
    os.closerange(0, 3)
    while True:
        with server.accept()[0] as peer:
            peer.sendall(str(sum(data[::4096])).encode())
"""
ASK_HOLDER = "import socket; print(socket.create_connection(('127.0.0.1', 7000)).recv(99))"


def cached(paths):
    """By file, so that one with two names counts once."""
    found = {}
    for path in paths:
        try:
            if (status := path.stat()).st_size and path.is_file():
                found[status.st_dev, status.st_ino] = host.cached_bytes(path)
        except FileNotFoundError:
            continue
    return found


def stored_files(rig):
    return [
        it for name in ["store", "cache", "repository", "slots"] for it in rig.server.files(name)
    ]


def evict(paths):
    os.sync()
    for path in filter(Path.is_file, paths):
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def on_all_cpus(function, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


def write_file(path, mib):
    return f"head -c {mib}M /dev/urandom | dd of={path} bs=1M iflag=fullblock oflag=direct"


def shared_cache(rig):
    with rig.server.configured(NO_POOL):
        template = rig.template("file", write_file("file", DATA_MIB))
        return cached_for_readers(rig, [rig.create(template) for _ in range(16)], "file", DATA_MIB)


def shared_volume(rig):
    mib, mount = rig.scaled(1024, in_lab=DATA_MIB), {"name": "shared", "path": "/data"}
    with rig.server.configured(NO_POOL):
        rig.call("POST", "/volumes", {"name": "shared"})
        writer = rig.create(volumeMounts=[mount])
        writer.envd.sh(write_file("/data/file", mib))
        writer.kill()
        readers = [rig.create(volumeMounts=[mount | {"readOnly": True}]) for _ in range(16)]
        return cached_for_readers(rig, readers, "/data/file", mib)


def cached_for_readers(rig, sandboxes, path, mib):
    """The cache of block devices, such as ublk's, is what the kernel calls buffers."""
    evict(stored_files(rig))
    buffers, most = meminfo("Buffers"), 0
    for sandbox in sandboxes:
        sandbox.envd.sh(f"dd if={path} of=/dev/null bs=1M iflag=direct")
        in_devices = max(meminfo("Buffers") - buffers, 0)
        most = max(most, sum(cached(stored_files(rig)).values()) + in_devices)
    if most < mib * MIB:
        raise RuntimeError(f"only {most // MIB} MiB were cached: the host evicts too soon")
    return row("MiB", [most / MIB], [mib])


def taken(rig, peaks):
    """Private pages and page tables of the VMMs and both servers, and all that the home caches."""
    pids = [*rig.server.vmms(), rig.server.worker(), rig.server.storage()]
    fields = [host.status_of(pid)[it] for pid in pids for it in ["RssAnon", "RssShmem", "VmPTE"]]
    memories = [it for it in rig.server.files("run/exports") if "-" in it.name]
    for file, size in cached([*stored_files(rig), *memories]).items():
        peaks[file] = max(peaks.get(file, 0), size)
    return sum(int(kib) << 10 for kib, _ in fields) + sum(peaks.values())


def family(rig, before_reading, descend=None):
    """`descend` makes the children of a parent, which by default come from one flat fork."""
    with rig.server.configured(NO_POOL):
        parent = rig.create(rig.template("large", memory_mib=1024))
        parent.envd.sh(f"python3 - <<'END'\n{HOLDER}\nEND")
        expected = parent.envd.sh(f'python3 -c "{ASK_HOLDER}"')
        evict(stored_files(rig))
        kernel, peaks = meminfo("SUnreclaim") + meminfo("KernelStack"), {}
        children = descend(parent) if descend else parent.fork(rig.scaled(64, in_lab=8))
        parent.kill()

        def read(child):
            before_reading(child)
            if child.envd.sh(f'python3 -c "{ASK_HOLDER}"') != expected:
                raise RuntimeError("a child's data is not its parent's")
            return child

        for batch in range(0, len(children), 16):
            on_all_cpus(read, children[batch : batch + 16])
            total = taken(rig, peaks)
        total += max(meminfo("SUnreclaim") + meminfo("KernelStack") - kernel, 0)
        still_running = len(rig.server.vmms())
        rig.clear()
    if sum(peaks.values()) < DATA_MIB * MIB:
        raise RuntimeError("the children's data was not cached: the host evicts too soon")
    notes = {"page_cache_mib": sum(peaks.values()) // MIB, "children": len(children)}
    notes["running"] = still_running
    return row("MiB", [still_running * 1024], [total / MIB], **notes)


def overcommit(rig):
    return family(rig, lambda _: None)


def overcommit_resumed(rig):
    return family(rig, lambda child: (child.do("pause"), child.resume()))


def beside_a_flat_fork(rig, before_reading, descend=None):
    ours, flat = family(rig, before_reading, descend), overcommit(rig)
    return row("times", [ours["ratio"]], [flat["ratio"]], **ours["notes"])


def overcommit_cycled(rig):
    def cycle(child):
        for _ in range(20):
            child.envd.sh(SMALL_CHANGE)
            child.do("pause")
            child.resume()

    return beside_a_flat_fork(rig, cycle)


def overcommit_tree(rig):
    def descend(parent, generations=3):
        children = parent.fork(rig.scaled(4, in_lab=2))
        if generations == 1:
            return children
        leaves = []
        for child in children:
            child.envd.sh(SMALL_CHANGE)
            leaves += descend(child, generations - 1)
            child.kill()
        return leaves

    return beside_a_flat_fork(rig, lambda _: None, descend)


def pause_bytes(rig):
    def sample():
        sandbox = rig.create(template)
        write = "head -c 64M /dev/urandom >/mnt/kept && head -c 448M /dev/urandom >/mnt/freed"
        sandbox.envd.sh(f"{write} && rm /mnt/freed")
        time.sleep(5)
        before = rig.server.files("store")
        sandbox.do("pause")
        stored = sum(it.stat().st_size for it in rig.server.files("store") - before)
        sandbox.kill()
        return stored / MIB

    # A commit would take the files away before they are measured.
    with rig.server.configured("[repository]\ncommit_delay_seconds = 600"):
        template = rig.template("with-ram", MOUNT_RAM, memory_mib=1024)
        return row("MiB", [sample() for _ in range(rig.samples(3))], [64])


def warm_files(rig):
    """Each has run the same command on a small file before, so that only the files are measured."""
    write = "mkdir hot; for n in $(seq 128); do head -c 1M /dev/urandom >hot/$n; done"
    recipe = Template().from_template("base").run_cmd(write)
    with rig.server.configured(NO_POOL), rig.server.as_the_sdks():
        Template.build(recipe.set_envs({"AENV_WARM": "/home/user/hot"}), "warm", memory_mb=512)
        sandboxes = [rig.create("warm") for _ in range(16)]
        on_all_cpus(lambda it: it.envd.sh("cat /bin/cat | wc -c"), sandboxes)
        evict(stored_files(rig))
        peaks = {}
        before = taken(rig, peaks)
        for sandbox in sandboxes:
            if int(sandbox.envd.sh("cat hot/* | wc -c")) != 128 * MIB:
                raise RuntimeError("a rollout did not read all of the files")
            growth = taken(rig, peaks) - before
        rig.clear()
    return row("MiB", [growth / MIB], [128])


def reclaim(rig):
    def sample():
        sandbox = rig.create("large")
        (vmm,) = rig.server.vmms()
        sandbox.envd.sh(MOUNT_RAM)
        sandbox.envd.sh("dd if=/dev/zero of=/mnt/fill bs=1M count=512")
        full, deadline = host.private_bytes(vmm), time.monotonic() + 30
        sandbox.envd.sh("rm /mnt/fill")
        returned = 0
        while time.monotonic() < deadline:
            returned = full - host.private_bytes(vmm)
            time.sleep(0.25)
        sandbox.kill()
        return returned / MIB

    with rig.server.configured(NO_POOL):
        rig.template("large", memory_mib=1024)
        return row("MiB", [sample() for _ in range(rig.samples(2))], [512])
