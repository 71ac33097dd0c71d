"""Each engine, driven directly. The machines are those that the server makes."""

import json
import os
import shutil
from pathlib import Path

from bench import envd
from bench.bare import GUEST_MAC, TAP, Vm
from harness import MIB

# The server gives each VM these, for volumes.
EMPTY_DRIVES = [f"volume{position}" for position in range(4)]


class Qemu(Vm):
    has_kvm = False

    def start(self, *more, **options):
        emulator = "tcg,tb-size=64 -cpu max,la57=off,erms=off,fsrm=off"
        # Free page reporting would punch holes in the memory file that others have mapped.
        command = f"""qemu-system-x86_64 -S -nodefaults -no-user-config -no-reboot -display none
            -M microvm,acpi=on,pit=off,suppress-vmdesc=on,memory-backend=ram -m {self.memory_mib}
            -accel {"kvm -cpu host" if self.has_kvm else emulator}
            -global migration.send-configuration=off -global migration.store-global-state=off
            -global virtio-mmio.force-legacy=off
            -qmp unix:control,server=on,wait=off -serial file:console
            -blockdev file,node-name=disk,filename=disk,cache.no-flush=on,locking=off
            -netdev tap,id=net,ifname={TAP},script=no,downscript=no
            -device virtio-blk-device,drive=disk
            -device virtio-net-device,netdev=net,guest_announce=off,mac={GUEST_MAC}
            -device virtio-balloon-device"""
        for drive in EMPTY_DRIVES:
            command += f" -blockdev null-co,node-name={drive},size=0"
            command += f" -device virtio-blk-device,drive={drive}"
        self.qmp = self.spawn([*command.split(), *more], **options).makefile("rw")
        self.call("qmp_capabilities")
        self.qmp.write('{"execute": "cont"}\n')
        self.qmp.flush()
        awaited = {"RESUME", "return"}
        while awaited:
            message = json.loads(self.qmp.readline())
            awaited -= {message.get("event"), *message}

    def call(self, command, **arguments):
        self.qmp.write(json.dumps({"execute": command, "arguments": arguments}) + "\n")
        self.qmp.flush()
        while "return" not in (message := json.loads(self.qmp.readline())):
            if "error" in message:
                raise RuntimeError(message)
        return message["return"]

    def boot(self, kernel, initramfs, arguments):
        ram = f"memory-backend-ram,id=ram,size={self.memory_mib}M"
        self.start("-object", ram, "-kernel", kernel, "-initrd", initramfs, "-append", arguments)

    def restore(self, snapshot):
        path = str(snapshot / "memory").replace(",", ",,")
        ram = f"memory-backend-file,id=ram,size={self.memory_mib}M,share=off,mem-path={path}"
        source = "file:/dev/stdin" if self.version >= (8, 2) else "fd:0"
        with (snapshot / "state").open() as state:
            self.start("-object", ram, "-incoming", source, stdin=state)

    def save(self, snapshot):
        """Leaves it frozen. Memory is read from outside, which is far quicker than `pmemsave`."""
        self.call("stop")
        self.call("xen-save-devices-state", filename=str(snapshot / "state"), live=False)
        where = self.call("human-monitor-command", **{"command-line": f"gpa2hva {MIB:#x}"})
        start, buffer = int(where.split()[-1], 16) - MIB, bytearray(MIB)
        with (
            Path(f"/proc/{self.process.pid}/mem").open("rb") as source,
            (snapshot / "memory").open("wb", buffering=0) as target,
        ):
            for offset in range(0, self.memory_mib * MIB, MIB):
                os.preadv(source.fileno(), [buffer], start + offset)
                target.write(buffer)

    def thaw(self):
        self.call("cont")


class Firecracker(Vm):
    def start(self):
        in_assets = sorted(Path(os.environ["AENV_ASSETS"]).glob("firecracker*/firecracker"))
        program = os.environ.get("AENV_FIRECRACKER") or shutil.which("firecracker") or in_assets[-1]
        self.spawn([program, "--api-sock", "control", "--level", "Warning"]).close()

    def call(self, method, path, **body):
        envd.exchange(self.connect(), method, path, body)

    def boot(self, kernel, initramfs, arguments):
        self.start()
        self.call("PUT", "/machine-config", vcpu_count=1, mem_size_mib=self.memory_mib)
        paths = {"kernel_image_path": str(kernel), "initrd_path": str(initramfs)}
        self.call("PUT", "/boot-source", **paths, boot_args=arguments)
        self.call("PUT", "/drives/root", drive_id="root", path_on_host="disk", is_root_device=False)
        for drive in EMPTY_DRIVES:
            paths = {"drive_id": drive, "path_on_host": os.devnull}
            self.call("PUT", f"/drives/{drive}", **paths, is_root_device=False)
        link = {"iface_id": "eth0", "host_dev_name": TAP, "guest_mac": GUEST_MAC}
        self.call("PUT", "/network-interfaces/eth0", **link)
        self.call("PUT", "/balloon", amount_mib=0, deflate_on_oom=True, free_page_reporting=True)
        self.call("PUT", "/actions", action_type="InstanceStart")

    def restore(self, snapshot, **options):
        self.start()
        memory = {"backend_type": "File", "backend_path": str(snapshot / "memory")}
        options |= {"snapshot_path": str(snapshot / "state"), "mem_backend": memory}
        self.call("PUT", "/snapshot/load", resume_vm=True, **options)

    def save(self, snapshot, **options):
        self.call("PATCH", "/vm", state="Paused")
        paths = {"snapshot_path": snapshot / "state", "mem_file_path": snapshot / "memory"}
        options |= {key: str(path) for key, path in paths.items()}
        self.call("PUT", "/snapshot/create", **options)

    def thaw(self):
        self.call("PATCH", "/vm", state="Resumed")
