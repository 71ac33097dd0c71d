"""The baseline: an engine with flat files and a ready tap, and no jail, cgroup or new identity."""

import base64
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from bench import envd
from harness import PATIENCE, host

TAP, GUEST, GUEST_MAC = "tap0", "169.254.77.2", "02:ae:00:00:00:02"
SET_UP_TAP = f"""
    tuntap add {TAP} mode tap
    link set {TAP} address 02:ae:00:00:00:01 up
    address add 169.254.77.1/30 dev {TAP}
    neighbour add {GUEST} lladdr {GUEST_MAC} dev {TAP}
"""


class Network:
    """A namespace with a tap, which one VM at a time may use."""

    def __init__(self):
        with self.entered(None):
            self.namespace = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
            subprocess.run(["ip", "-batch", "-"], input=SET_UP_TAP, text=True, check=True)

    @classmethod
    def of(cls, pid):
        """The one that a process is in."""
        network = cls.__new__(cls)
        network.namespace = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
        return network

    @staticmethod
    @contextmanager
    def entered(namespace):
        """Moves this thread there for a while. None is a new one."""
        with Path("/proc/thread-self/ns/net").open() as home:
            libc, kind = host.libc, host.NEW_NET
            host.check(libc.setns(namespace, kind) if namespace else libc.unshare(kind))
            try:
                yield
            finally:
                host.check(libc.setns(home.fileno(), kind))

    def dial(self):
        """A guest that boots drops or refuses connections, and TCP would wait a whole second."""
        patience, deadline = 0.2, time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            try:
                with self.entered(self.namespace):
                    connection = socket.create_connection((GUEST, envd.PORT), patience)
            except OSError:
                patience = min(patience * 1.5, 5)
                time.sleep(0.01)
            else:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return connection
        raise TimeoutError("a bare guest does not answer")


def copy_disk(source, target):
    host.run("cp", "--reflink=auto", source, target)


class Vm:
    """What the engines have in common. A snapshot is a folder with `state`, `memory` and `disk`."""

    def __init__(self, folder, network, memory_mib):
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.network, self.memory_mib, self.process = network, memory_mib, None
        self.envd = envd.Envd(network.dial, {"X-Access-Token": "token"})

    def spawn(self, command, **options):
        """Gives a connection to the socket `control`, as soon as it is there."""
        with self.network.entered(self.network.namespace), (self.folder / "log").open("w") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} | options
            self.process = subprocess.Popen(command, cwd=self.folder, **options)
        return self.connect()

    def connect(self):
        while self.process.poll() is None:
            control = socket.socket(socket.AF_UNIX)
            if control.connect_ex(str(self.folder / "control")) == 0:
                return control
            control.close()
            time.sleep(0.001)
        raise RuntimeError(f"a bare VMM ended: {(self.folder / 'log').read_text()}")

    def introduce(self):
        identity = {"sandboxId": "bare", "templateId": "bare", "accessToken": "token"}
        identity["entropy"] = base64.b64encode(os.urandom(64)).decode()
        body = {"clock": {"sinceEpoch": {"secs": int(time.time()), "nanos": 0}}, "init": identity}
        envd.exchange(self.network.dial(), "POST", "/control/v1/init", body, {"x-control-key": "k"})

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def remove(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
