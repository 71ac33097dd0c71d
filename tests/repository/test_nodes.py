"""What one node commits, another has."""

import json
import subprocess

from e2b import Sandbox

from harness import PATIENCE, host, wait_for
from harness.cli import Aenv
from harness.guest import (
    ask,
    checksum,
    connect,
    create,
    fork,
    sh,
    snapshot,
    start_keeper,
    write_random,
)
from harness.server import assert_refused


def committed(server, sandbox):
    wait_for("the commit", lambda: server.detail(sandbox)["snapshotStage"] == "committed")


def test_an_empty_home_restores_running_processes_and_uploads_only_what_it_adds(cluster):
    source = create()
    start_keeper(source)
    ask(source, "(step := 1)")
    snapshot(source, "first")
    before = cluster.store.sizes("blobs")

    with cluster.node() as second:
        assert "building the template" not in second.log.read_text()
        copy = create("first", **second.sdk_options)
        assert ask(copy, "(step := step + 1)") == "2"
        assert cluster.store.sizes("blobs") == before
        snapshot(copy, "second")
        added = set(cluster.manifest("second")["files"]) - set(cluster.manifest("first")["files"])
        assert len(cluster.store.sizes("blobs")) == len(before) + len(added) <= len(before) + 3
        assert ask(create("second"), "step") == "2"


def test_a_paused_sandbox_is_committed_with_its_record_and_then_needs_no_local_file(cluster):
    server, sandbox = cluster.first, create(metadata={"run": "7"}, allow_internet_access=False)
    start_keeper(sandbox)
    ask(sandbox, "(step := 1)")
    fork(sandbox, 1)[0].kill()
    assert server.detail(sandbox)["snapshotStage"] == "captured"

    def records():
        names = cluster.store.sizes("sandboxes")
        return [json.loads(cluster.store.read(f"sandboxes/{name}")) for name in names]

    sandbox.pause()
    committed(server, sandbox)
    (first,) = records()
    record = first["record"]
    assert (record["metadata"], record["egress"]["internet"]) == ({"run": "7"}, False)
    assert record["access_token"] == server.detail(sandbox)["envdAccessToken"]
    server.api.put(f"/sandboxes/{sandbox.sandbox_id}/network", json={}).raise_for_status()
    committed(server, sandbox)
    (second,) = records()
    assert (second["epoch"] > first["epoch"], second["record"]["egress"]["internet"]) == (
        True,
        True,
    )

    ask(connect(sandbox), "(step := 2)")
    server.stop()
    assert not server.staged()
    for chunk in server.files("cache"):
        chunk.unlink()
    (server.home / "cache").rmdir()
    server.start()
    assert server.detail(sandbox)["snapshotStage"] == "committed"
    assert ask(connect(sandbox), "step") == "2"
    sandbox.kill()
    wait_for("its record to go", lambda: not cluster.store.sizes("sandboxes"))


def test_a_pause_is_durable_before_it_is_committed(cluster):
    with cluster.node("commit_delay_seconds = 3600") as server:
        sandbox = create(**server.sdk_options)
        sandbox.pause()
        assert server.detail(sandbox)["snapshotStage"] == "durable"
        server.stop()
        assert len(cluster.store.sizes("sandboxes")) == 1
        server.start()
        sandbox.kill()
        wait_for("its record to go", lambda: not cluster.store.sizes("sandboxes"))


def test_a_collection_spares_a_sandbox_on_another_node_whose_snapshot_is_deleted(cluster, tmp_path):
    aenv, source = Aenv(cluster.first, tmp_path), create()
    written = write_random(source, "data", 8)
    snapshot(source, "doomed")
    source.kill()
    with cluster.node(more="[cache]\nlimit_mib = 32") as second:
        user = create("doomed", **second.sdk_options)
        aenv.run("delete", "--snapshot", "doomed")
        assert aenv.json("gc")["otherNodes"] == [second.api.get("/node").json()["nodeID"]]
        assert checksum(user, "data") == written

        user.kill()
        wait_for("garbage", lambda: second.collect(dryRun=True)["bytes"] > 8 << 20)
        before = cluster.store.sizes("blobs")
        assert aenv.lines("gc", "--dry-run")[0].startswith("Would free")
        assert cluster.store.sizes("blobs") == before
        assert aenv.json("gc")["bytes"] == sum(before.values()) - sum(
            cluster.store.sizes("blobs").values()
        )
    assert "not another node" in aenv.complaint("gc", "--forget-node", "nobody")


def test_a_running_sandbox_keeps_no_space_for_what_is_committed(cluster):
    server, sandbox = cluster.first, create()
    written = write_random(sandbox, "data", 16)
    snapshot(sandbox, "it")
    (storage,) = (
        pid for pid, (words, _) in host.processes().items() if str(server.home / "store") in words
    )
    wait_for("the space", lambda: not server.staged() and not host.deleted_files_of(storage))
    assert checksum(sandbox, "data") == written


def test_a_home_with_sandboxes_refuses_another_repository(cluster, tmp_path):
    with cluster.node() as server:
        sandbox = create(**server.sdk_options)
        server.end()
        elsewhere = tmp_path / "other.toml"
        elsewhere.write_text(f'[repository]\npath = "{tmp_path}/empty"')
        command = server.command(
            "serve", "--config", elsewhere, "--listen=127.0.0.1:0", f"--engine={server.engine}"
        )
        refused = subprocess.run(
            command, check=False, capture_output=True, text=True, timeout=PATIENCE
        )
        server.start()
        assert "does not hold the repository" in refused.stderr
        assert not (tmp_path / "empty/repository.json").exists()
        assert sh(sandbox, "git --version").startswith("git version")


def test_garbage_is_collected_unasked(cluster):
    before = cluster.store.sizes("blobs")
    with cluster.node("gc_interval_seconds = 1") as server:
        snapshot(create(**server.sdk_options), "brief")
        server.delete_all()
        wait_for("a collection", lambda: cluster.store.sizes("blobs") == before)


def test_a_foreign_snapshot_is_refused_with_the_reason_and_boots_from_its_disk(cluster):
    server, source = cluster.first, create()
    source.files.write("note", "on disk")
    snapshot(source, "foreign")
    source.kill()
    document = cluster.manifest("foreign")
    manifest = document["manifest"]
    # As from other assets too, so that its kernel has to come from the repository.
    ours = manifest["guest"]["assets"]
    document = json.loads(json.dumps(document).replace(ours, "0" * len(ours)))

    def create_with(change, **body):
        changed = document | {"manifest": document["manifest"] | change}
        cluster.store.write("names/foreign/default.json", json.dumps(changed).encode())
        wait_for("the node to forget it", lambda: server.collect() and not has_state())
        return server.api.post("/v2/sandboxes", json={"templateID": "foreign", **body})

    def has_state():
        return (server.home / f"store/{manifest['id']}.state.blob").exists()

    other_cpu = {"provenance": manifest["provenance"] | {"cpu_features": ["avx512f"]}}
    engine = {"name": "firecracker", "version": "1.16.1", "kvm": True}
    other_engine = {"provenance": manifest["provenance"] | {"engine": engine}}
    assert_refused(create_with(other_cpu), 400, "lacks avx512f")
    assert_refused(create_with(other_engine), 400, "it needs firecracker 1.16.1")
    booted = create_with(other_engine, memory=False).raise_for_status().json()
    assert sh(Sandbox.connect(booted["sandboxID"]), "cat note") == "on disk"

    cluster.store.write("names/foreign/default.json", b'{"version": 99}')
    answer = server.api.post("/v2/sandboxes", json={"templateID": "foreign"})
    assert_refused(answer, 500, "names/foreign/default.json has format version 99")
    assert server.api.get("/snapshots").json() == []
    assert server.api.delete("/templates/foreign").status_code == 204
