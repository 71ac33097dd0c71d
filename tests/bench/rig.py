"""Both sides of a run: a server, and the means to make the same guests without one."""

import json
import os
import shutil
import socket
import tempfile
from functools import cached_property
from pathlib import Path

from bench import envd
from bench.bare import Network, copy_disk
from bench.engines import Firecracker, Qemu
from harness import MIB, host, wait_for
from harness.server import Server

# What the server has `base` do before it captures it.
WARM_UP = "python3 -c 'import json, os, subprocess' && git --version && sudo true && bash -lic true"
FOR_A_DAY = {"timeout": 86400}
NO_SPARES = "[pool]\nmax_spares = 0"
MOUNT_RAM = "sudo mount -t tmpfs -o size=600M ram /mnt"
LINGERING = "[pool]\nmax_lingering = 64"
NO_POOL = f"{NO_SPARES}\nstandby_vmms = 0"


class Sandbox:
    def __init__(self, rig, made):
        self.rig, self.id = rig, made["sandboxID"]
        headers = {"E2b-Sandbox-Id": self.id, "X-Access-Token": made["envdAccessToken"]}
        self.envd = envd.Envd(rig.dial, headers)

    def do(self, verb, **body):
        return self.rig.call("POST", f"/sandboxes/{self.id}/{verb}", body)

    def resume(self):
        self.do("resume", **FOR_A_DAY)
        self.envd.ping()

    def fork(self, count):
        return [
            Sandbox(self.rig, it["sandbox"]) for it in self.do("fork", count=count, **FOR_A_DAY)
        ]

    def kill(self):
        self.rig.call("DELETE", f"/sandboxes/{self.id}")


class Rig:
    def __init__(self, folder, options):
        self.folder, self.options = folder, options
        self.server = Server(folder, options.engine, options.disk_export, pool=True)
        self.vms, self.networks = [], []

    def __enter__(self):
        self.server.start()
        self.node = self.call("GET", "/node")
        self.engine, self.has_kvm = self.node["engine"]["name"], self.node["kvm"]
        Qemu.has_kvm = self.has_kvm
        Qemu.version = tuple(map(int, self.node["engineVersion"].split(".")[:2]))
        return self

    def __exit__(self, *_):
        try:
            self.clear()
        finally:
            self.server.stop()

    def clear(self):
        while self.vms:
            self.vms.pop().remove()
        self.server.delete_all()
        wait_for("slots to go", self.is_clear)

    def is_clear(self):
        self.server.collect()
        slots = list((self.server.home / "slots").iterdir())
        return len(slots) == self.server.metrics()["aenv_pool_standby_vmms"]

    def vmms_in_use(self):
        """Those that run a guest: no standby, and no spare, which is frozen."""
        running = [it["sandboxID"] for it in self.call("GET", "/sandboxes")]
        records = [json.loads((self.server.home / "records" / it).read_text()) for it in running]
        slots = {it["record"]["placement"]["slot"] for it in records}
        return [pid for pid, slot in self.server.vmms().items() if slot.name in slots]

    def samples(self, wanted):
        return min(wanted, self.options.samples)

    def scaled(self, size, in_lab):
        """A guest in the lab is emulated inside an emulator, so some rows must be smaller there."""
        return in_lab if self.options.in_lab else size

    def dial(self):
        connection = socket.create_connection(("127.0.0.1", self.server.port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def call(self, method, path, body=None):
        answer = envd.exchange(self.dial(), method, path, body, {"X-API-Key": self.server.key})
        return json.loads(answer) if answer else None

    def create(self, template="base", **more):
        """Returns once envd has replied through the proxy."""
        body = {"templateID": template, **FOR_A_DAY, **more}
        sandbox = Sandbox(self, self.call("POST", "/sandboxes", body))
        sandbox.envd.ping()
        return sandbox

    def template(self, name, script="true", memory_mib=512):
        sandbox = self.create(memoryMB=memory_mib)
        sandbox.envd.sh(f"{WARM_UP} && {script}")
        sandbox.do("snapshots", name=name)
        sandbox.kill()
        return name

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def bare_vm(self, network=0, memory_mib=512):
        """One that is yet to be given a disk and started, on the `network`th tap."""
        self.networks += [Network() for _ in range(len(self.networks), network + 1)]
        kind = Qemu if self.engine == "qemu" else Firecracker
        self.vms.append(vm := kind(self.folder, self.networks[network], memory_mib))
        return vm

    def boot_bare(self, script="true", memory_mib=512):
        """Boots the server's own guest, and has it run the same commands."""
        assets = Path(os.environ["AENV_ASSETS"])
        parts = [assets / part for part in (assets / "current").read_text().split()]
        kernel, initramfs, root = map(
            Path.joinpath, parts, ["vmlinux", "initramfs.cpio", "root.ext4"]
        )
        vm = self.bare_vm(memory_mib=memory_mib)
        copy_disk(root, vm.folder / "disk")
        vm.boot(kernel, initramfs, self.kernel_arguments)
        vm.introduce()
        vm.envd.sh(f"{WARM_UP} && {script} && sync")
        return vm

    def bare_template(self, script="true", memory_mib=512):
        vm, snapshot = self.boot_bare(script, memory_mib), self.new_folder()
        vm.save(snapshot)
        vm.kill()
        shutil.move(vm.folder / "disk", snapshot)
        os.sync()
        return snapshot

    @cached_property
    def bare_base(self):
        return self.bare_template()

    @cached_property
    def kernel_arguments(self):
        sandbox = self.create()
        words = sandbox.envd.sh("cat /proc/cmdline").split()
        sandbox.kill()
        return " ".join(it for it in words if not it.startswith(("virtio_mmio.device", "pci=")))


def warm(snapshot):
    """Brings back whatever the host has evicted of a bare snapshot's memory."""
    memory = snapshot / "memory"
    if host.cached_bytes(memory) < memory.stat().st_size:
        with memory.open("rb", buffering=0) as file:
            while file.read(MIB):
                pass
