"""A real etcd, and links to it that can be cut."""

import base64
import os
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress

import httpx
import pytest

from harness import host, wait_for
from harness.unpooled import client

PREFIX = "/aenv/default/"


def encode(text):
    return base64.b64encode(text.encode()).decode()


class Etcd:
    """One member. Its data is in memory, so that no guest's writing holds up its leases."""

    def __init__(self, folder, *flags):
        if "AENV_ETCD_PROGRAM" not in os.environ:
            pytest.skip("there is no etcd: it is not on PATH, and nor is micromamba")
        self.log, self.flags, self.port = folder / "etcd.log", flags, host.free_port()
        self.url, self.peer_url = (f"http://127.0.0.1:{it}" for it in [self.port, host.free_port()])
        self.data = tempfile.TemporaryDirectory(dir="/dev/shm")
        self.api = client(self.url)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self.data.cleanup()

    def spawn(self):
        command = [os.environ["AENV_ETCD_PROGRAM"], f"--data-dir={self.data.name}"]
        command += [f"--{it}-client-urls={self.url}" for it in ["listen", "advertise"]]
        command += [f"--{it}-peer-urls={self.peer_url}" for it in ["listen", "initial-advertise"]]
        command += [f"--initial-cluster=default={self.peer_url}", *self.flags]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def start(self):
        self.spawn()
        wait_for("etcd", self.is_up)

    def is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(httpx.TransportError):
            return self.api.post("/v3/kv/range", json={"key": encode("any")}).is_success

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def killed(self):
        self.kill()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def stalled(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def call(self, verb, folder):
        keys = {"key": encode(f"{PREFIX}{folder}/"), "range_end": encode(f"{PREFIX}{folder}0")}
        return self.api.post(f"/v3/kv/{verb}", json=keys).raise_for_status().json()

    def read(self, folder):
        """The values under it, by their names in it."""
        found = self.call("range", folder).get("kvs", [])
        pairs = ([base64.b64decode(it[part]).decode() for part in ["key", "value"]] for it in found)
        return {key.removeprefix(f"{PREFIX}{folder}/"): value for key, value in pairs}

    def revision(self):
        return int(self.call("range", "nothing")["header"]["revision"])


class Carrier(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.to)) as other:
            other.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.carry, args=(other, self.request), daemon=True).start()
            self.carry(self.request, other)

    def carry(self, source, target):
        with suppress(OSError):
            while (data := source.recv(65536)) and self.server.is_whole.wait():
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


class Link(socketserver.ThreadingTCPServer):
    """A way to a port. While it is cut nothing passes, and what was sent arrives afterwards."""

    daemon_threads, request_queue_size = True, 1024

    def __init__(self, to):
        super().__init__(("127.0.0.1", 0), Carrier)
        self.to, self.url = to, f"http://127.0.0.1:{self.server_address[1]}"
        self.is_whole = threading.Event()
        self.is_whole.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @contextmanager
    def cut(self):
        self.is_whole.clear()
        try:
            yield
        finally:
            self.is_whole.set()
