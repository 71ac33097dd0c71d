"""A cgroup for a server's VMs, under v1 or v2."""

import secrets
from contextlib import suppress
from pathlib import Path

MOUNT = Path("/sys/fs/cgroup")
IS_V2 = (MOUNT / "cgroup.controllers").exists()
CONTROLLERS = ["cpu", "memory", "pids"]


def path_of(pid, controller):
    """The cgroup that a process is in."""
    lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
    fields = (line.split(":", 2) for line in lines)
    return next(Path(path) for _, names, path in fields if IS_V2 or controller in names.split(","))


class Cgroup:
    def __init__(self, path):
        self.path = path

    @classmethod
    def unused(cls):
        """It stays inside whatever limits this process's memory, where the kernel allows that."""
        above = Path("/") if IS_V2 else path_of("self", "memory")
        return cls(above / f"aenv-test-{secrets.token_hex(4)}")

    def folder(self, controller):
        return MOUNT / ("" if IS_V2 else controller) / self.path.relative_to("/")

    def read(self, v2, v1):
        name = v2 if IS_V2 else v1
        return (self.folder(name.split(".")[0]) / name).read_text().strip()

    def memory_in_use(self):
        return int(self.read("memory.current", "memory.usage_in_bytes"))

    def limit_memory(self, size):
        """None lifts the limit."""
        name, none = ("memory.max", "max") if IS_V2 else ("memory.limit_in_bytes", "-1")
        (self.folder("memory") / name).write_text(str(size or none))

    def limit_cpu(self, percent):
        (self.folder("cpu") / ("cpu.max" if IS_V2 else "cpu.cfs_quota_us")).write_text(
            str(percent * 1000)
        )

    def children(self):
        return {child for it in CONTROLLERS for child in self.folder(it).glob("*/")}

    def remove(self):
        for folder in [*self.children(), *map(self.folder, CONTROLLERS)]:
            with suppress(FileNotFoundError):
                folder.rmdir()
