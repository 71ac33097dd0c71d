"""A real `aenv-server`, with a home of its own."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tomllib
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock
from urllib.parse import quote

import httpx

from harness import PATIENCE, host, wait_for
from harness.cgroups import Cgroup
from harness.unpooled import client

# Every limit that is off by default, each too wide to be in a test's way.
ALL_LIMITS = {
    "limits": {
        "disk_mib_per_second": 2000,
        "disk_operations_per_second": 200_000,
        "network_mbit_per_second": 10_000,
    },
    "capacity": {"max_sandboxes": 64, "max_total_memory_mib": 65536},
}


def assert_refused(answer, status, cause):
    assert (answer.status_code, answer.json()["code"]) == (status, status), answer.text
    assert cause in answer.json()["message"]


class Server:
    def __init__(self, folder, engine, disk_export, always="", limits=False, pool=False):
        """`always` has tables of settings that hold for every start.

        Without `pool` there are no spare VMs or standby VMMs, so that each VMM is some sandbox's.
        """
        self.pool = pool
        self.always, self.limits, self.cgroup = always, limits, Cgroup.unused()
        self.crash_file = folder / "crash"
        self.bin = Path(os.environ["AENV_BIN"])
        # With characters that break whatever pastes a path into a list of options.
        self.home = folder / "home, of a server"
        self.log = folder / "server.log"
        self.engine, self.disk_export = engine, disk_export
        self.config = folder / "aenv.toml"
        self.configure()
        self.key = "e2b_" + secrets.token_hex(20)
        self.port = host.free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.api = client(self.url, headers={"X-API-Key": self.key})
        self.process = None

    @property
    def sdk_variables(self):
        return {"E2B_API_KEY": self.key, "E2B_API_URL": self.url, "E2B_SANDBOX_URL": self.url}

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

    def configure(self, settings="", top=""):
        """Writes the file for the next start. `settings` may go on with its network table."""
        text = f'{top}\n[network]\nname_servers = ["127.0.0.1"]\n{settings}\n{self.always}\n'
        given = tomllib.loads(text)
        defaults = {table: dict(keys) for table, keys in ALL_LIMITS.items() if self.limits}
        defaults.setdefault("limits", {})["cgroup"] = str(self.cgroup.path)
        if not self.pool:
            defaults["pool"] = {"max_spares": 0, "standby_vmms": 0}
        for table, keys in defaults.items():
            missing = [key for key in keys if key not in given.get(table, {})]
            header = f"[{table}]\n"
            lines = "".join(f"{key} = {json.dumps(keys[key])}\n" for key in missing)
            text = (text if table in given else text + header).replace(header, header + lines)
        self.config.write_text(text)

    @contextmanager
    def configured(self, settings="", top=""):
        """Serves with other settings for a while. `top` has the keys that are in no table."""
        self.end()
        self.configure(settings, top)
        try:
            self.start()
            yield
        finally:
            self.end()
            self.configure()
            self.start()

    def command(self, verb, *more):
        return [self.bin / "aenv-server", verb, "--home", self.home, *more]

    def start(self):
        self.spawn()
        wait_for("the server to be ready", self.is_healthy)

    def spawn(self):
        flags = ["--config", self.config, f"--listen=127.0.0.1:{self.port}"]
        flags += [f"--engine={self.engine}", f"--disk-export={self.disk_export}"]
        with self.log.open("a") as log:
            variables = os.environ | {"AENV_API_KEY": self.key, "AENV_CRASH_FILE": self.crash_file}
            self.process = subprocess.Popen(
                self.command("serve", *flags), env=variables, stdout=log, stderr=log
            )

    def is_healthy(self):
        assert self.process.poll() is None, f"the server ended:\n{self.log.read_text()}"
        try:
            return self.api.get("/health").status_code == 204
        except httpx.TransportError:
            return False

    def end(self, how=signal.SIGTERM):
        """Ends the server alone, and gives its status."""
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    def stop(self):
        """Ends everything."""
        subprocess.run(self.command("stop"), check=True, timeout=PATIENCE, stdout=sys.stderr)
        self.process.wait(PATIENCE)
        self.cgroup.remove()

    def storage(self):
        """The storage process's pid, if there is one."""
        folder = str(self.home / "run")
        return next((pid for pid, (words, _) in host.processes().items() if folder in words), None)

    def ending(self, sandbox):
        """Waits for it to end, and gives all that is known of that."""
        wait_for("it to end", lambda: self.state_of(sandbox) is None)
        return self.api.get(f"/ended-sandboxes/{sandbox.sandbox_id}").raise_for_status().json()

    def restore(self, sandbox):
        return self.api.post(f"/sandboxes/{sandbox.sandbox_id}/restore", json={"timeout": 3600})

    def metrics(self):
        """Each value, by its name with its labels."""
        lines = self.api.get("/metrics").raise_for_status().text.splitlines()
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

    def manifest(self, name):
        """Of `template:tag`, in the repository that is in its home."""
        path = self.home / f"repository/names/{name.replace(':', '/')}.json"
        return json.loads(path.read_text())["manifest"]

    def staged(self):
        """The files in its store that are not just pointers to committed ones."""
        return {path for path in self.files("store") if path.suffix != ".blob"}

    def vmms(self):
        """The slot's folder of each VMM, by pid. It is where the VMM's console goes."""
        consoles = {pid: Path(output) for pid, (_, output) in host.processes().items()}
        return {pid: path.parent for pid, path in consoles.items() if self.home in path.parents}

    def files(self, folder):
        walk = os.walk(self.home / folder)
        return {Path(parent, name) for parent, folders, names in walk for name in folders + names}

    def holdings(self):
        """All that this server and its helpers have on the host."""
        home = str(self.home)
        ours = [words for words, _ in host.processes().values() if home in " ".join(words)]
        alive = self.process.poll() is None
        return {
            "processes": sorted(words[1] for words in ours),
            "vmms": self.vmms(),
            "cgroups": self.cgroup.children(),
            "mounts": host.mounts_under(self.home),
            "links": {name for name in host.links() if name.startswith("aenv")},
            "namespaces": host.namespaces_held_by(self.process.pid) if alive else set(),
            "devices": host.ublk_devices() if self.disk_export == "ublk" else [],
            "tables": host.run("nft", "list", "tables").splitlines(),
            **{folder: self.files(folder) for folder in ["slots", "store"]},
            "repository": {
                path.with_suffix("")
                for folder in ["blobs", "names", "steps", "sandboxes", "holds", "condemned"]
                for path in self.files(f"repository/{folder}")
                # What a killed server had half written is collected only after a day.
                if "#" not in path.name
            },
            # The memory file of `base` stays once it has been used.
            "exports": {
                path
                for path in self.files("run/exports")
                if not (self.home / f"store/{path.name}.state.blob").exists()
            },
        }
