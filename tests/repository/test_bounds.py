"""Neither the cache nor a chain of layers grows without bound, and neither gives wrong data."""

import os
import shutil
import threading

import pytest
from e2b import CommandExitException

from harness import MIB, host, wait_for
from harness.guest import ask, checksum, create, each, sh, snapshot, start_keeper, write_random
from harness.server import own_server

# A repository on the home's own disk is not cached.
ON_A_BUCKET = pytest.mark.parametrize("running_cluster", ["oss"], indirect=True, scope="session")


def disk_usage(folder):
    total = folder.stat().st_blocks
    for entry in os.scandir(folder):
        try:
            total += entry.stat().st_blocks
        except FileNotFoundError:
            continue
    return total * 512


@ON_A_BUCKET
def test_images_of_four_times_the_cache_all_read_right(cluster, report):
    limit = 32

    def make(name):
        source = create()
        written = write_random(source, "data", limit)
        snapshot(source, name)
        source.kill()
        return name, written

    images = dict(each(make, ["a", "b", "c", "d"]))
    with cluster.node(more=f"[cache]\nlimit_mib = {limit}") as server:
        usage, done = [], threading.Event()

        def watch():
            while not done.wait(0.01):
                usage.append(disk_usage(server.home / "cache"))

        def read_twice(name):
            sandbox = create(name, **server.sdk_options)
            return {checksum(sandbox, "data") for _ in range(2)}

        threading.Thread(target=watch, daemon=True).start()
        read = each(read_twice, images)
        done.set()
        assert read == [{written} for written in images.values()]
        report(f"a cache with a limit of {limit} MiB took at most {max(usage) / MIB:.1f} MiB")
        assert 0.9 * limit * MIB < max(usage) <= 1.1 * limit * MIB
        assert not server.staged()


@ON_A_BUCKET
def test_the_cache_drops_what_was_collected_and_gives_way_on_a_short_disk(cluster, tmp_path):
    def cache_64_mib(name):
        source = create()
        written = write_random(source, "data", 64)
        snapshot(source, name)
        source.kill()
        wait_for("the commit to take its files", lambda: not server.staged())
        reader = create(name)
        assert checksum(reader, "data") == written
        reader.kill()
        wait_for("its slot to go", lambda: not server.files("slots"))
        return disk_usage(server.home / "cache")

    host.run("mount", "-t", "tmpfs", "-o", "size=1500m", "small", tmp_path)
    settings = f"[repository]\n{cluster.store.settings}\n[capacity]\nmin_free_disk_mib = 200"
    try:
        with own_server(tmp_path, cluster.config.option, settings) as server:
            cached = cache_64_mib("deleted")
            server.delete_all()
            wait_for(
                "it to shrink",
                lambda: server.collect() and disk_usage(server.home / "cache") < cached - 60 * MIB,
            )

            assert cache_64_mib("kept") > 64 * MIB
            with (tmp_path / "filler").open("wb") as filler:
                os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(tmp_path).free - 170 * MIB)
            assert sh(create("kept"), "stat -c %s data") == str(64 * MIB)
            server.delete_all()
    finally:
        host.run("umount", "--lazy", tmp_path)


def test_many_generations_restore_right_from_few_layers(cluster, report, pytestconfig):
    count = 300 if pytestconfig.option.full else 80
    sandbox, kept, depths = create(), [0, 16, 17, count // 2, count - 1], []
    start_keeper(sandbox)
    for generation in range(count):
        sandbox.files.write(f"history/{generation}", str(generation))
        name = f"generation-{generation}" if generation in kept else "latest"
        if generation in kept:
            ask(sandbox, f"(generation := {generation})")
        snapshot(sandbox, name)
        manifest = cluster.manifest(name)["manifest"]
        depths += [len(manifest["disk"]), len(manifest["memory"])]
        # Some go on in the same VM, and some in one that was restored.
        if generation % 50 == 25:
            sandbox.kill()
            sandbox = create(name)
    report(f"in {count} generations, the deepest stack had {max(depths)} layers")
    assert max(depths) <= 33

    cluster.first.collect()
    with cluster.node() as second:
        for generation in kept:
            restored = create(f"generation-{generation}", **second.sdk_options)
            script = "echo 3 > /proc/sys/vm/drop_caches; grep -h '' /home/user/history/* | sort -n"
            assert sh(restored, script, user="root").split() == [
                str(n) for n in range(generation + 1)
            ]
            assert ask(restored, "generation") == str(generation)
            restored.kill()


def flip(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


def test_a_flipped_bit_never_reaches_a_guest(cluster):
    source = create()
    written = write_random(source, "data", 8)
    snapshot(source, "it")
    source.kill()
    document = cluster.manifest("it")
    layer = document["manifest"]["disk"][-1] + ".lsmt"
    blob = document["files"][layer]["sha256"]

    with cluster.node() as server:
        sandbox = create("it", **server.sdk_options)
        assert checksum(sandbox, "data") == written
        for chunk in server.files("cache"):
            chunk.write_bytes(flip(chunk.read_bytes(), chunk.stat().st_size // 2))
        assert checksum(sandbox, "data") == written
        assert sh(create("it", **server.sdk_options), "python3 -c 'print(6 * 7)'") == "42"

        whole = cluster.store.read(f"blobs/{blob}")
        cluster.store.write(f"blobs/{blob}", flip(whole, len(whole) // 2))
        for chunk in (server.home / "cache").glob(f"{blob}.*"):
            chunk.unlink()
        with pytest.raises(CommandExitException, match="Input/output error"):
            checksum(sandbox, "data")
        log = server.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs?level=warn").text
        assert f"{layer} is damaged in the repository" in log

        cluster.store.write(f"blobs/{blob}", whole)
        assert checksum(sandbox, "data") == written
