"""A process that answers HTTP, and what tests ask of one that serves the API."""

import os
import secrets
import signal
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock
from urllib.parse import quote

import httpx

from harness import PATIENCE, host, wait_for
from harness.unpooled import client


def new_key():
    return "e2b_" + secrets.token_hex(20)


class Service:
    def __init__(self, folder, key=None):
        self.bin, self.key = Path(os.environ["AENV_BIN"]), key or new_key()
        self.log, self.config = folder / "server.log", folder / "aenv.toml"
        self.port, self.process = host.free_port(), None
        self.url = f"http://127.0.0.1:{self.port}"
        # A gateway may take the place of `url` and `api`, and never of `own`.
        self.api = self.own = client(self.url, headers={"X-API-Key": self.key})

    def start(self):
        self.spawn()
        wait_for("it to be ready", self.is_healthy)

    def is_healthy(self):
        assert self.process.poll() is None, f"it ended:\n{self.log.read_text()}"
        return self.answers()

    def answers(self):
        try:
            return self.own.get("/health").status_code == 204
        except httpx.TransportError:
            return False

    def end(self, how=signal.SIGTERM):
        """Ends the server alone, and gives its status. SIGTERM lets it finish its open streams."""
        worker = self.worker()
        self.process.send_signal(how)
        status = self.process.wait(PATIENCE)
        if how == signal.SIGKILL:
            wait_for("its worker to die", lambda: worker not in host.processes())
        return status

    def worker(self):
        """The pid that serves. The process that was started only supervises it, if it has one."""
        children = host.children_of(self.process.pid)
        processes, wanted = host.processes(), str(self.process.args[1])
        workers = (pid for pid in children if pid in processes and processes[pid][0][1] == wanted)
        return next(workers, self.process.pid)

    @property
    def sdk_variables(self):
        urls = dict.fromkeys(["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"], self.url)
        return {"E2B_API_KEY": self.key} | urls

    @property
    def sdk_options(self):
        """What points one call of the SDK at this server."""
        return {"api_key": self.key, "api_url": self.url, "sandbox_url": self.url}

    @contextmanager
    def as_the_sdks(self):
        """Points every call of the SDK at this server, and past any proxy."""
        direct = {name: it for name, it in os.environ.items() if name.upper()[-6:] != "_PROXY"}
        with mock.patch.dict(os.environ, direct | self.sdk_variables, clear=True):
            yield

    def ending(self, sandbox):
        """Waits for it to end, and gives all that is known of that."""
        wait_for("it to end", lambda: self.state_of(sandbox) is None)
        return self.api.get(f"/ended-sandboxes/{sandbox.sandbox_id}").raise_for_status().json()

    def restore(self, sandbox):
        return self.api.post(f"/sandboxes/{sandbox.sandbox_id}/restore", json={"timeout": 3600})

    def metrics(self):
        """Each value, by its name with its labels."""
        lines = self.own.get("/metrics").raise_for_status().text.splitlines()
        pairs = (line.rpartition(" ")[::2] for line in lines if not line.startswith("#"))
        return Counter({name: float(value) for name, value in pairs})

    def state_of(self, sandbox):
        """`running`, `paused`, or None once it has ended."""
        answer = self.api.get(f"/sandboxes/{sandbox.sandbox_id}")
        return None if answer.status_code == 404 else answer.raise_for_status().json()["state"]

    def delete_all(self):
        while sandboxes := self.api.get("/v2/sandboxes").json():
            for sandbox in sandboxes:
                self.api.delete(f"/sandboxes/{sandbox['sandboxID']}")
        while endings := self.api.get("/ended-sandboxes").json():
            for ended in endings:
                self.api.delete(f"/ended-sandboxes/{ended['sandboxID']}").raise_for_status()
        # The last release has no volumes.
        if (volumes := self.api.get("/volumes")).is_success:
            for volume in volumes.json():
                self.api.delete(f"/volumes/{volume['volumeID']}").raise_for_status()
        while snapshots := self.api.get("/snapshots").json():
            for snapshot in snapshots:
                self.api.delete(f"/templates/{quote(snapshot['snapshotID'])}").raise_for_status()
        for template in self.api.get("/templates").raise_for_status().json():
            if not template["isDefault"]:
                self.api.delete(f"/templates/{template['templateID']}").raise_for_status()

    def collect(self, **options):
        return self.api.post("/repository/gc", json=options).raise_for_status().json()

    def detail(self, sandbox):
        return self.api.get(f"/sandboxes/{sandbox.sandbox_id}").raise_for_status().json()
