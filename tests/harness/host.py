"""The host's side: namespaces for the tests to run in, and measurements of what a server holds."""

import ctypes
import errno
import itertools
import json
import mmap
import os
import signal
import socket
import struct
import subprocess
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

NEW_MOUNT, NEW_NET = 0x20000, 0x40000000
# Without it, a writable mapping of a file that is larger than the memory is refused.
MAP_NORESERVE = 0x4000
libc = ctypes.CDLL(None, use_errno=True)
# Above SeaweedFS's, and below those that Linux gives to connections.
ports = itertools.count(20_000)


def check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def isolate():
    """Moves this thread, and all that it starts, where there is no route out."""
    check(libc.unshare(NEW_MOUNT | NEW_NET))
    run("mount", "--make-rprivate", "/")
    run("ip", "link", "set", "lo", "up")


def hide_useless_kvm(server):
    """A KVM that interprets guests costs each server a second of CPU to rule out, at each start."""
    findings = subprocess.run([server, "doctor"], check=False, capture_output=True, text=True)
    if "/dev/kvm emulates guest kernels" in findings.stdout:
        run("mount", "--bind", "/dev/null", "/dev/kvm")


def forbid_ptrace():
    """For this thread and all that it starts, as a container's seccomp filter may."""
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    ptrace, refuse, allow = 101, 0x50000 | errno.EPERM, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, ptrace)]
    steps += [(give, 0, 0, refuse), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    set_seccomp, with_filter = 22, 2
    check(
        libc.prctl(set_seccomp, with_filter, struct.pack("HP", len(steps), ctypes.addressof(code)))
    )


@contextmanager
def in_network_of(pid):
    """Moves this thread into a process's network namespace for a while."""
    with (
        Path("/proc/thread-self/ns/net").open() as home,
        Path(f"/proc/{pid}/ns/net").open() as away,
    ):
        check(libc.setns(away.fileno(), NEW_NET))
        try:
            yield
        finally:
            check(libc.setns(home.fileno(), NEW_NET))


def free_port():
    """Never the same twice, so it stays free for as long as its server takes to start."""
    while True:
        port = next(ports)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def processes():
    """The arguments of each live process, and where its standard output goes, by pid."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            arguments = (folder / "cmdline").read_bytes().decode(errors="replace").split("\0")
            found[int(folder.name)] = (arguments, os.readlink(folder / "fd/1"))
        except OSError:
            continue
    return found


def network_of(pid):
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")
    return None


def children_of(pid):
    with suppress(FileNotFoundError):
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return []


def kill(pids, how=signal.SIGKILL):
    for pid in filter(None, pids):
        with suppress(ProcessLookupError):
            os.kill(pid, how)


def links():
    return {link["ifname"] for link in json.loads(run("ip", "-json", "link"))}


def mounts_under(folder):
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines())
    decoded = (point.replace("\\040", " ") for point in points)
    return [point for point in decoded if point.startswith(str(folder))]


def ublk_devices():
    return sorted(path.name for path in Path("/dev").glob("ublk[bc][0-9]*"))


def open_files_of(pid):
    held = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        try:
            held.append(os.readlink(descriptor))
        except FileNotFoundError:
            continue
    return held


def namespaces_held_by(pid):
    return {target for target in open_files_of(pid) if target.startswith("net:")}


def deleted_files_of(pid):
    return [target for target in open_files_of(pid) if target.endswith(" (deleted)")]


def guest_memory(pids):
    """Sums what smaps says of these VMMs' memory files, in bytes. Pss counts a shared page once."""
    total, counts = Counter(), False
    for pid in pids:
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            name, *rest = line.split()
            if not name.endswith(":"):
                counts = "/run/exports/" in line or " /memory" in line
            elif counts and rest[1:] == ["kB"]:
                total[name.rstrip(":")] += int(rest[0]) << 10
    return total


def status_of(pid):
    """The words of each line in a process's or a thread's `status`."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: rest.split() for name, _, rest in (line.partition(":") for line in lines)}


def meminfo(name):
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{name}:"))


def private_bytes(pid):
    """A process's resident memory that no file backs."""
    return int(status_of(pid)["RssAnon"][0]) << 10


def file_sizes(root):
    """Of the files under `root`, by their paths in it. A server may be removing them meanwhile."""
    sizes = {}
    for parent, _, names in os.walk(root):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                sizes[str(path.relative_to(root))] = path.stat().st_size
    return sizes


def cached_bytes(path):
    """How much of a file is in the page cache."""
    size = path.stat().st_size
    pages = (ctypes.c_ubyte * -(-size // mmap.PAGESIZE))()
    flags = mmap.MAP_PRIVATE | MAP_NORESERVE
    with path.open("rb") as file, mmap.mmap(file.fileno(), size, flags) as mapping:
        start = ctypes.c_char.from_buffer(mapping)
        check(libc.mincore(ctypes.byref(start), ctypes.c_size_t(size), pages))
        del start
    return sum(page & 1 for page in pages) * mmap.PAGESIZE
