"""Nodes read each other's caches. This needs a server with the cargo feature `peers`."""

import os
import signal

import pytest

from harness import MIB, wait_for
from harness.cluster import Cluster
from harness.guest import checksum, create, snapshot, write_random

# More than a working set, so that a create cannot have fetched it all.
SIZE_MIB = 112


@pytest.fixture(scope="module")
def cluster(pytestconfig, tmp_path_factory):
    with Cluster(tmp_path_factory, pytestconfig.option, "peers = true") as cluster:
        cluster.start_stores()
        cluster.add("scheduler")
        yield cluster


@pytest.fixture
def image(cluster):
    """The name of a template that no node has cached, and the checksum of its file."""
    maker, name = cluster.new_node(), f"image-{os.urandom(4).hex()}"
    maker.start()
    sandbox = create(**maker.sdk_options)
    expected = write_random(sandbox, "data", SIZE_MIB)
    snapshot(sandbox, name)
    sandbox.kill()
    maker.stop()
    return name, expected


def start_on(cluster, node, image):
    """Starts it and reads its file, and gives how many bytes of blobs the store sent for that."""
    name, expected = image
    with cluster.bucket.gate.watching() as exchanges:
        sandbox = create(name, **node.sdk_options)
        assert checksum(sandbox, "data") == expected
    sandbox.kill()
    layers = cluster.call(node, "need", template=name).json()["layers"]
    asked = {"layers": [it["key"] for it in layers], "except": ""}
    address = cluster.call(node, "report").json()["inventory"]["peer_address"]

    def is_announced():
        return all(cluster.call(cluster.schedulers[0], "peers", **asked).json())

    assert address and wait_for("its layers to be announced", is_announced)
    return sum(it.size for it in exchanges if it.method == "GET" and "/blobs/" in it.path)


def test_three_cold_nodes_read_little_more_from_the_store_than_one(cluster, image, report):
    nodes = [cluster.add_node() for _ in range(3)]
    first, *later = (start_on(cluster, node, image) for node in nodes)
    shown = " and ".join(f"{it / MIB:.1f}" for it in later)
    report(f"the first node read {first / MIB:.1f} MiB from the store, and the others {shown}")
    assert first > SIZE_MIB * MIB and first + sum(later) <= 1.5 * first


@pytest.mark.parametrize("fault", ["lies", "hangs", "dies"])
def test_a_peer_that_fails_costs_only_time(cluster, image, fault):
    while len(cluster.nodes) < 2:
        cluster.add_node()
    peer, reader = cluster.nodes[:2]
    old = set((peer.home / "cache").iterdir())
    start_on(cluster, peer, image)
    storage = peer.storage()
    if fault == "lies":
        for chunk in set((peer.home / "cache").iterdir()) - old:
            with chunk.open("r+b") as file:
                file.write(os.urandom(chunk.stat().st_size))
        assert start_on(cluster, reader, image) > SIZE_MIB * MIB
        assert "does not match its checksum" in (reader.home / "storage.log").read_text()
        return

    sandbox = create(image[0], **reader.sdk_options)
    failures = (reader.home / "storage.log").read_text().count("a peer has failed")
    os.kill(storage, signal.SIGSTOP if fault == "hangs" else signal.SIGKILL)
    try:
        assert checksum(sandbox, "data") == image[1]
    finally:
        if fault == "hangs":
            os.kill(storage, signal.SIGCONT)
    assert (reader.home / "storage.log").read_text().count("a peer has failed") > failures
    sandbox.kill()
    # Or it would go on passing over that peer.
    reader.stop()
    reader.start()
