"""Two gateways, two schedulers and three nodes, each of which runs up to four sandboxes.

The SDK uses the first gateway. After each test, everything is started again and deleted, and etcd and
the bucket must be as they were at the start.
"""

import pytest

from harness import wait_for
from harness.cluster import Cluster

NODE = "commit_delay_seconds = 0\n[capacity]\nmax_sandboxes = 4"


@pytest.fixture(scope="session")
def running_cluster(pytestconfig, tmp_path_factory):
    with Cluster(tmp_path_factory, pytestconfig.option, "abandon_seconds = 3600") as cluster:
        cluster.start_stores()
        for _ in range(3):
            cluster.add_node(repository=NODE)
        for kind in ["scheduler", "gateway"] * 2:
            cluster.add(kind)
        cluster.await_ready()
        with cluster.gateways[0].as_the_sdks():
            yield cluster, cluster.contents()


@pytest.fixture
def cluster(running_cluster):
    cluster, start = running_cluster
    parts = [*cluster.gateways, *cluster.schedulers, *cluster.nodes]
    logged = [part.log.stat().st_size for part in parts]
    yield cluster
    for part, size in zip(parts, logged, strict=True):
        print(f"== {part.log.parent.name}\n{part.log.read_bytes()[size:][-20_000:].decode()}")
    for node in cluster.nodes:
        if node.process.poll() is None:
            wait_for("it to be in the cluster", node.is_healthy)
            node.api.delete(f"/nodes/{node.id}/drain").raise_for_status()
    cluster.await_ready()
    gateway = cluster.gateways[0]
    gateway.delete_all()
    wait_for("all to be as it was", lambda: gateway.collect() and cluster.contents() == start)
    wait_for("the VMs to go", lambda: not any(node.vmms() for node in cluster.nodes))


@pytest.fixture
def gateway(cluster):
    return cluster.gateways[0]
