"""Real gateways, schedulers and nodes, on a real etcd and a real bucket."""

import hashlib
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager

from harness import host, wait_for
from harness.etcd import Etcd, Link
from harness.server import VOLUMES_NOTICE, Server
from harness.service import Service, new_key
from harness.stores import seaweedfs

FOLDERS = ["blobs", "names", "steps", "sandboxes", "condemned"]


class Part(Service):
    """A gateway or a scheduler."""

    def __init__(self, kind, folder, key, settings):
        super().__init__(folder, key)
        self.kind, self.settings = kind, settings
        self.config.write_text(settings)

    def spawn(self):
        command = [self.bin / "aenv-server", self.kind, f"--listen=127.0.0.1:{self.port}"]
        variables = os.environ | {"AENV_API_KEY": self.key, "AENV_CONFIG": self.config}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)

    def kill(self):
        self.end(signal.SIGKILL)

    @contextmanager
    def configured(self, settings="", top=""):
        self.restart(f"{top}\n{settings}\n{self.settings}")
        try:
            yield
        finally:
            self.restart(self.settings)

    def restart(self, settings):
        self.kill()
        self.config.write_text(settings)
        self.start()


class Node(Server):
    def start(self):
        super().start()
        self.id = self.own.get("/node").json()["nodeID"]

    def kill(self):
        """As a power cut would."""
        self.end(signal.SIGKILL)
        host.kill(self.vmms())
        self.kill_storage_and_holder()
        wait_for("its processes to go", lambda: not self.vmms() and not self.storage())


class Cluster(ExitStack):
    """Whatever it starts ends with it. `settings` are more keys for the table `cluster`."""

    def __init__(self, folders, options, settings=""):
        super().__init__()
        self.folders, self.options, self.settings, self.key = folders, options, settings, new_key()
        self.gateways, self.schedulers, self.nodes = [], [], []
        self.secrets_key = os.urandom(32).hex()
        self.before_start = lambda part: None
        token = hashlib.sha256(f"aenv cluster {self.key}".encode()).hexdigest()
        self.token = {"X-Aenv-Cluster-Token": token}

    def start_stores(self):
        self.bucket = self.enter_context(seaweedfs(self.folders.mktemp("store")))
        self.etcd = self.enter_context(Etcd(self.folders.mktemp("etcd")))

    def table(self):
        """Gives a link of its own to etcd, and settings that use it."""
        link = self.enter_context(Link(self.etcd.port))
        return link, f'[cluster]\netcd = ["{link.url}"]\n{self.settings}\n'

    def add(self, kind):
        link, table = self.table()
        part = Part(kind, self.folders.mktemp(kind), self.key, table)
        part.link = link
        self.before_start(part)
        part.spawn()
        self.callback(part.kill)
        getattr(self, f"{kind}s").append(part)
        return part

    def new_node(self, kind=Node, repository="", **more):
        """One that is yet to be started. `repository` has more keys for that table."""
        (link, table), options = self.table(), self.options
        settings = f"{table}[repository]\n{self.bucket.settings}\n{repository}"
        folder = self.folders.mktemp("node")
        node = kind(folder, options.engine, options.disk_export, settings, key=self.key, **more)
        node.link = link
        node.variables["AENV_SECRETS_KEY"] = self.secrets_key
        return node

    def add_node(self, *arguments, home=None, **more):
        self.nodes.append(node := self.new_node(*arguments, **more))
        node.home = home or node.home
        self.callback(host.run, "rm", "-r", node.home)
        self.callback(node.stop)
        self.before_start(node)
        node.start()
        return node

    def await_ready(self):
        """Starts again whatever has ended, and waits until each part knows of all the others."""
        parts = [*self.nodes, *self.schedulers, *self.gateways]
        for part in parts:
            if part.process.poll() is not None:
                part.spawn()
        for part in parts:
            wait_for("a part to be ready", part.is_healthy)
        wanted = [(it, "aenv_scheduler_nodes", len(self.nodes)) for it in self.schedulers]
        wanted += [(it, "aenv_gateway_nodes", len(self.nodes)) for it in self.gateways]
        wanted += [(it, "aenv_gateway_etcd_up", 1) for it in self.gateways]
        wait_for("them to meet", lambda: all(it.metrics()[name] == n for it, name, n in wanted))

    def contents(self):
        """What is kept of sandboxes and snapshots, in etcd and in the bucket."""
        in_etcd = {it: set(self.etcd.read(it)) for it in ["sandboxes", "owned", "forfeit"]}
        names = lambda it: {name for name in self.bucket.sizes(it) if VOLUMES_NOTICE not in name}
        return {"etcd": in_etcd} | {it: names(it) for it in FOLDERS}

    def node_of(self, sandbox):
        owner = self.gateways[0].detail(sandbox)["clientID"]
        return next(node for node in self.nodes if node.id == owner)

    def call(self, part, route, **body):
        """As another part would."""
        return part.own.post(f"/cluster/v1/{route}", json=body, headers=self.token)


class Fronted(Node):
    """A node whose clients go through its cluster's gateway."""

    cluster = None

    def hide_behind(self, cluster):
        self.cluster, self.gateway = cluster, cluster.gateways[0]
        self.url, self.api = self.gateway.url, self.gateway.api

    def start(self):
        super().start()
        if self.cluster:
            self.cluster.await_ready()

    def configured(self, settings="", top=""):
        owner = self.gateway if "[tls]" in settings else super()
        return owner.configured(settings, top)

    def blobs(self):
        return self.cluster.bucket.sizes("blobs")

    def holdings(self):
        others = {pid for node in self.cluster.nodes for pid in node.vmms()}
        return super().holdings() | {"repository": self.cluster.contents(), "vmms": others}


@contextmanager
def behind_a_gateway(folders, options):
    with Cluster(folders, options, "lease_seconds = 60") as cluster:
        cluster.start_stores()
        first = cluster.add_node(Fronted, limits=options.limits)
        for _ in range(1, options.gateway):
            cluster.add_node()
        cluster.add("scheduler")
        cluster.add("gateway")
        cluster.await_ready()
        first.hide_behind(cluster)
        yield first
