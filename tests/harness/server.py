"""A real `aenv-server`, with a home of its own."""

import json
import os
import signal
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

from harness import PATIENCE, host, settle, wait_for
from harness.cgroups import Cgroup
from harness.service import Service

# Every limit that is off by default, each too wide to be in a test's way.
ALL_LIMITS = {
    "limits": {
        "disk_mib_per_second": 2000,
        "disk_operations_per_second": 200_000,
        "network_mbit_per_second": 10_000,
    },
    "capacity": {"max_sandboxes": 64, "max_total_memory_mib": 65536},
}

# Once a repository has had a volume, it keeps this among its build steps.
VOLUMES_NOTICE = "volumes.json"


def assert_refused(answer, status, cause):
    assert (answer.status_code, answer.json()["code"]) == (status, status), answer.text
    assert cause in answer.json()["message"]


@contextmanager
def own_server(folder, options, settings="", start=True, **variables):
    """One that a test has to itself, and that the SDK uses meanwhile."""
    folder.mkdir(exist_ok=True)
    server = Server(folder, options.engine, options.disk_export, settings)
    server.variables = variables
    try:
        if start:
            server.start()
        with server.as_the_sdks():
            yield server
    finally:
        if server.process:
            print(server.log.read_text()[-20_000:])
            server.stop()
            host.run("rm", "-r", server.home)


class Server(Service):
    # Unless this or the settings say so, no VM lingers, so that each resume is a restore.
    lingers = False

    def __init__(self, folder, engine, disk_export, always="", limits=False, pool=False, key=None):
        """`always` has tables of settings that hold for every start.

        Without `pool` there are no spare VMs or standby VMMs, so that each VMM is some sandbox's.
        """
        super().__init__(folder, key)
        self.pool = pool
        # What its environment has besides this process's.
        self.variables = {}
        self.always, self.limits, self.cgroup = always, limits, Cgroup.unused()
        self.crash_file = folder / "crash"
        # With characters that break whatever pastes a path into a list of options.
        self.home = folder / "home, of a server"
        self.engine, self.disk_export = engine, disk_export
        self.configure()

    def configure(self, settings="", top=""):
        """Writes the file for the next start. `settings` may go on with its network table."""
        text = f'{top}\n[network]\nname_servers = ["127.0.0.1"]\n{settings}\n{self.always}\n'
        given = tomllib.loads(text)
        defaults = {table: dict(keys) for table, keys in ALL_LIMITS.items() if self.limits}
        defaults.setdefault("limits", {})["cgroup"] = str(self.cgroup.path)
        if not self.pool:
            defaults["pool"] = {"max_spares": 0, "standby_vmms": 0}
        if not self.lingers:
            defaults.setdefault("pool", {})["max_lingering"] = 0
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

    def spawn(self):
        flags = ["--config", self.config, f"--listen=127.0.0.1:{self.port}"]
        flags += [f"--engine={self.engine}", f"--disk-export={self.disk_export}"]
        with self.log.open("a") as log:
            variables = os.environ | {"AENV_API_KEY": self.key, "AENV_CRASH_FILE": self.crash_file}
            variables |= self.variables
            self.process = subprocess.Popen(
                self.command("serve", *flags), env=variables, stdout=log, stderr=log
            )

    def stop(self):
        """Ends everything."""
        subprocess.run(self.command("stop"), check=True, timeout=PATIENCE, stdout=sys.stderr)
        self.process.wait(PATIENCE)
        self.cgroup.remove()

    def refusal_to_start(self):
        """Starts it, and gives its log once it has failed."""
        logged = self.log.stat().st_size if self.log.exists() else 0
        self.spawn()
        wait_for("it to end or to serve", lambda: self.process.poll() is not None or self.answers())
        assert self.process.poll() == 1
        return self.log.read_bytes()[logged:].decode()

    def storage(self):
        """The storage process's pid, if there is one."""
        return next(iter(self.helpers("storage")), None)

    def helpers(self, *verbs):
        """The pids of its helper processes of these kinds."""
        folder, processes = str(self.home / "run"), host.processes().items()
        return [pid for pid, (words, _) in processes if folder in words and words[1] in verbs]

    def relays(self):
        """The pids of the relays that share a network with one of its VMMs."""
        networks = {host.network_of(pid) for pid in self.vmms()}
        relays = (pid for pid, (words, _) in host.processes().items() if words[1:2] == ["relay"])
        return [pid for pid in relays if host.network_of(pid) in networks - {None}]

    def kill_storage_and_holder(self):
        """No storage process can take over after this, so the running sandboxes are lost."""
        # While it is stopped, the storage process cannot replace its holder.
        if storage := self.storage():
            os.kill(storage, signal.SIGSTOP)
        host.kill(self.helpers("hold-exports"))
        wait_for("the holder to die", lambda: not self.helpers("hold-exports"))
        host.kill([storage])

    def manifest(self, name):
        """Of `template:tag`, in the repository that is in its home."""
        path = self.home / f"repository/names/{name.replace(':', '/')}.json"
        return json.loads(path.read_text())["manifest"]

    def blobs(self):
        """The size of each in the repository, by name."""
        return host.file_sizes(self.home / "repository/blobs")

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

    def holdings_when_settled(self):
        settle(lambda: not self.files("slots"))
        settle(lambda: not self.staged())
        return self.holdings()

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
            "namespaces": host.namespaces_held_by(self.worker()) if alive else set(),
            "devices": host.ublk_devices() if self.disk_export == "ublk" else [],
            "tables": host.run("nft", "list", "tables").splitlines(),
            **{folder: self.files(folder) for folder in ["slots", "store"]},
            "repository": {
                path.with_suffix("")
                for folder in ["blobs", "names", "steps", "sandboxes", "holds", "condemned"]
                for path in self.files(f"repository/{folder}")
                # What a killed server had half written is collected only after a day.
                if "#" not in path.name and path.name != VOLUMES_NOTICE
            },
            # The memory file of `base` stays once it has been used. It is named for its top layer.
            "exports": {
                path
                for path in self.files("run/exports")
                if not (self.home / f"store/{path.stem}.lsmt.blob").exists()
            },
        }
