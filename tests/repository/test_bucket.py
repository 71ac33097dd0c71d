"""What only a remote store shows: round trips, and outages."""

import os
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import httpx
import pytest
from e2b import CommandExitException

from harness import MIB, PATIENCE, host, wait_for
from harness.gate import round_trips
from harness.guest import (
    ask,
    checksum,
    connect,
    create,
    doom,
    sh,
    snapshot,
    start_keeper,
    write_random,
)
from harness.server import assert_refused
from harness.volumes import create_with, mounts_in, new_volume

pytestmark = pytest.mark.parametrize("running_cluster", ["oss"], indirect=True, scope="session")


def far_away(_):
    """Without latency, requests that are sent together might still finish one after another."""
    time.sleep(0.1)


def evict_top_layer(cluster, server, name):
    """Makes sure that what was written last has to be fetched, and gives its blob's digest."""
    document = cluster.manifest(name)
    digest = document["files"][document["manifest"]["disk"][-1] + ".lsmt"]["sha256"]
    for chunk in (server.home / "cache").glob(f"{digest}.*"):
        chunk.unlink()
    return digest


def test_a_cold_restore_of_a_large_snapshot_takes_few_round_trips_and_bytes(cluster, report):
    source = create()
    start_keeper(source)
    ask(source, "(step := 7), len(ballast := os.urandom(1 << 20) * 128)")
    sh(source, "head -c 1M /dev/urandom > m; for i in {1..640}; do cat m; done > large")
    snapshot(source, "large")
    source.kill()
    document = cluster.manifest("large")
    size = sum(blob["size"] for blob in document["files"].values())
    assert size > 1024 * MIB

    first = create("large")
    ask(first, "step")
    first.kill()
    recorded = document["manifest"]["id"] + ".json"
    wait_for("the working set", lambda: recorded in cluster.store.sizes("working-sets"))

    with cluster.node() as second:
        # What it fetched for `base` does not count as a head start.
        second.stop()
        for chunk in second.files("cache"):
            chunk.unlink()
        with cluster.store.gate.watching() as startup:
            second.start()
        with cluster.store.gate.watching(far_away) as exchanges:
            assert ask(create("large", **second.sdk_options), "step") == "7"
    trips, read = round_trips(exchanges), sum(it.size for it in exchanges)
    ahead = sum(it.size for it in startup)
    report(
        f"a cold restore of {size / MIB:.0f} MiB took {trips} round trips in {len(exchanges)} requests, "
        f"and read {read / size:.1%}, after {ahead / size:.1%} for `base` at the server's start"
    )
    assert trips <= 15
    assert read + ahead < 0.15 * size


@pytest.mark.parametrize("outage", ["stopped", "slow", 503, "hang up"])
def test_guests_and_commits_wait_out_an_outage(cluster, outage):
    source = create()
    written = write_random(source, "data", 4)
    snapshot(source, "it")
    over = threading.Event()
    fault = {"stopped": lambda _: None, "slow": lambda _: over.wait() and None}.get(
        outage, lambda _: outage
    )

    with cluster.node("commit_delay_seconds = 0") as server, ThreadPoolExecutor() as pool:
        reader, pausing = (create("it", **server.sdk_options) for _ in range(2))
        sh(reader, "dd --version; cksum --version")
        evict_top_layer(cluster, server, "it")
        stopped = cluster.store.stopped() if outage == "stopped" else nullcontext()
        with cluster.store.gate.watching(fault) as exchanges, stopped:
            pausing.pause()
            reading, naming = (
                pool.submit(checksum, reader, "data"),
                pool.submit(snapshot, source, "later"),
            )

            def was_asked(method, folder):
                tries = [it for it in exchanges if it.method == method and folder in it.path]
                return len(tries) >= (1 if outage in ["stopped", "slow"] else 5)

            wait_for(
                "a read and a write", lambda: was_asked("GET", "/blobs/") and was_asked("PUT", "/")
            )
            assert server.detail(pausing)["snapshotStage"] == "durable"
            assert not (reading.done() or naming.done())
            over.set()

        assert (reading.result(), naming.result()) == (written, None)
        wait_for("the commit", lambda: server.detail(pausing)["snapshotStage"] == "committed")
        assert checksum(connect(pausing, **server.sdk_options), "data") == written


def test_a_dead_writer_waits_out_an_outage_over_a_restart_of_its_server(cluster):
    with cluster.node("patience_seconds = 1") as server, server.as_the_sdks():
        volumes = [new_volume(server, name) for name in ["kept", "discarded"]]
        writers = [create_with(server, (volume.name, "/data")) for volume in volumes]
        for writer in writers:
            sh(writer, "echo synced >/data/file; sync")

        def await_tries():
            failed = lambda: server.log.read_text().count("a lost sandbox's volumes")
            before = failed()
            wait_for("more tries", lambda: failed() >= before + len(writers))

        with cluster.store.gate.watching(lambda it: 503 if "/volumes" in it.path else None):
            host.kill(server.vmms())
            await_tries()
            server.end()
            server.start()
            await_tries()
            server.api.delete(f"/sandboxes/{writers[1].sandbox_id}?discardWrites=true")
            assert mounts_in(server.ending(writers[1])) == {"/data": "interrupted"}
        assert mounts_in(server.ending(writers[0])) == {"/data": "unflushed"}
        assert [len(volume.list("/")) for volume in volumes] == [1, 0]


def test_past_its_patience_a_read_fails_and_a_create_is_refused_until_the_store_is_back(cluster):
    source = create()
    written = write_random(source, "data", 4)
    snapshot(source, "it")
    with cluster.node("patience_seconds = 1") as server:
        sandbox = create("it", **server.sdk_options)
        sh(sandbox, "dd --version; cksum --version")
        layer = evict_top_layer(cluster, server, "it")
        with cluster.store.gate.watching(
            lambda it: 503 if layer in it.path or "/names/" in it.path else None
        ):
            with pytest.raises(CommandExitException, match="Input/output error"):
                checksum(sandbox, "data")
            answer = server.api.post("/v2/sandboxes", json={"templateID": "it"})
            assert_refused(answer, 503, "names/it")
        assert checksum(sandbox, "data") == written


def test_a_failed_read_of_a_templates_memory_does_not_void_its_later_sandboxes(cluster):
    sh(source := create(), "head -c 64M /dev/urandom >/dev/shm/data")
    snapshot(source, "it")
    with cluster.node("patience_seconds = 1") as server:
        victim = create("it", **server.sdk_options)
        with cluster.store.gate.watching(lambda it: 503 if "/blobs/" in it.path else None):
            doom(victim, "cksum /dev/shm/data")
            assert server.ending(victim)["endReason"] == "storage_failure"
        later = create("it", **server.sdk_options)
        sh(later, "cksum /dev/shm/data")
        later.kill()
        assert server.ending(later)["sound"]


@pytest.mark.parametrize("last_write", ["/blobs/", "/names/"])
def test_a_server_that_dies_in_a_commit_leaves_the_old_snapshot_or_the_new(cluster, last_write):
    server, sandbox = cluster.first, create()
    sandbox.files.write("note", "old")
    snapshot(sandbox, "it")
    sandbox.files.write("note", "new")

    def die(exchange):
        if (
            exchange.method == "PUT"
            and last_write in exchange.path
            and server.process.poll() is None
        ):
            server.end(signal.SIGKILL)

    with cluster.store.gate.watching(die) as exchanges:
        with pytest.raises(httpx.TransportError):
            server.api.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={"name": "it"})
        wait_for("the store to finish", lambda: all(it.end < float("inf") for it in exchanges))
    server.start()
    server.collect()
    assert create("it").files.read("note") == ("new" if last_write == "/names/" else "old")
    assert sandbox.files.read("note") == "new"


def test_a_guest_that_waits_for_the_store_is_refused_a_pause_at_once(cluster):
    server, sandbox = cluster.first, create()
    written = write_random(sandbox, "data", 4)
    snapshot(sandbox, "it")
    wait_for("the file to leave the store", lambda: not server.staged())
    layer = evict_top_layer(cluster, server, "it")
    with ThreadPoolExecutor() as pool:
        with cluster.store.gate.watching(lambda it: 403 if layer in it.path else None) as exchanges:
            reading = pool.submit(checksum, sandbox, "data")
            # They come a second apart, so by then it has waited for longer than any disk takes.
            wait_for(
                "six tries",
                lambda: (
                    max(
                        Counter(it.range for it in exchanges if layer in it.path).values(),
                        default=0,
                    )
                    >= 6
                ),
            )
            answer = server.api.post(f"/sandboxes/{sandbox.sandbox_id}/pause")
            assert_refused(answer, 503, "waiting for the repository")
        assert reading.result() == written


def test_wrong_credentials_are_refused_and_never_reach_the_running_guests(cluster):
    server, sandbox = cluster.first, create()
    written = write_random(sandbox, "data", 4)
    snapshot(sandbox, "it")
    wait_for("the file to leave the store", lambda: not server.staged())
    server.end()
    command = server.command(
        "serve", "--config", server.config, "--listen=127.0.0.1:0", f"--engine={server.engine}"
    )
    wrong = os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}
    refused = subprocess.run(
        command, env=wrong, check=False, capture_output=True, text=True, timeout=PATIENCE
    )
    assert "check the AWS_* credentials" in refused.stderr
    assert "wrong" not in (server.home / "launch.json").read_text()
    server.start()
    evict_top_layer(cluster, server, "it")
    assert checksum(sandbox, "data") == written
