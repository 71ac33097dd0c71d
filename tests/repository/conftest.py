"""One repository of each kind, and nodes with empty homes that share it.

After each test everything is deleted and collected, and the repository must be as it was at the start.
"""

import json
import os
from contextlib import ExitStack, contextmanager

import pytest

from harness import host, wait_for
from harness.server import Server
from harness.stores import Folder, seaweedfs


class Cluster:
    def __init__(self, store, config, folders):
        self.store, self.config, self.folders = store, config, folders

    @contextmanager
    def node(self, repository="", more=""):
        """Serves from an empty home. `repository` has more keys for that table."""
        settings = f"[repository]\n{self.store.settings}\n{repository}\n{more}"
        options = self.config.option
        server = Server(self.folders.mktemp("node"), options.engine, options.disk_export, settings)
        try:
            server.start()
            yield server
            server.delete_all()
        finally:
            print(server.log.read_text()[-20_000:])
            server.stop()
        host.run("rm", "-r", server.home)

    def manifest(self, name):
        return json.loads(self.store.read(f"names/{name}/default.json"))

    def contents(self):
        return {
            folder: self.store.sizes(folder)
            for folder in ["blobs", "names", "sandboxes", "condemned"]
        }


@pytest.fixture(scope="session", params=["posix_fs", "oss"])
def running_cluster(request, pytestconfig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [it for it in os.environ if it.upper().endswith("_PROXY")]:
            patch.delenv(name)
        if request.param == "posix_fs":
            store = Folder(folder)
            stack.callback(host.run, "rm", "-r", folder)
        else:
            store = stack.enter_context(seaweedfs(folder))
        cluster = Cluster(store, pytestconfig, tmp_path_factory)
        cluster.first = stack.enter_context(cluster.node("commit_delay_seconds = 0"))
        for name, value in cluster.first.sdk_variables.items():
            patch.setenv(name, value)
        yield cluster, cluster.contents()


@pytest.fixture
def cluster(running_cluster):
    """Its node `first` is the one that the SDK uses by default."""
    cluster, start = running_cluster
    yield cluster
    first = cluster.first
    if first.process.poll() is not None:
        first.start()
    first.delete_all()
    for gone in first.collect()["otherNodes"]:
        first.collect(forgetNode=gone)
    wait_for(
        "the repository to be as it was", lambda: first.collect() and cluster.contents() == start
    )
    wait_for("the store to be empty", lambda: not first.staged())
