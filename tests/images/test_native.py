"""overlaybd images: `aenv push` writes them, and they start without a download."""

import os

from harness import MIB, host
from harness.guest import checksum, connect, create, fork, sh, snapshot
from harness.layouts import file
from harness.registries import blob_bytes, copy, skopeo

LARGE = """
FROM {base}
RUN head -c 16M /dev/urandom >/seed && for i in $(seq 64); do cat /seed; done >/large
ENV KIND=large
WORKDIR /srv
"""


def test_a_large_image_runs_after_a_fraction_of_it_is_fetched(
    server, aenv, registry, debian, tmp_path, report
):
    (tmp_path / "Dockerfile").write_text(LARGE.format(base=debian))
    aenv.run("build", tmp_path, "--tag=large")
    aenv.run("push", "large", f"{registry.direct}/large:1")
    size = sum(it["size"] for it in registry.layers("large:1"))
    assert size > 1024 * MIB
    aenv.run("template", "delete", "large")
    before = server.collect()["keptBytes"]

    reference = f"{registry.address}/large:1"
    with registry.gate.watching() as exchanges:
        aenv.run("pull", reference)
        sandbox = create(reference)
        assert sh(sandbox, "echo $KIND $PWD; stat -c %s /large") == f"large /srv\n{1 << 30}"
    fetched = blob_bytes(exchanges)
    report(
        f"a native image of {size / MIB:.0f} MiB: {fetched / size:.1%} fetched by its first command"
    )
    assert fetched < size / 10
    assert server.collect()["keptBytes"] - before < size / 5
    assert sh(sandbox, "tail -c 16M /large | cksum") == sh(sandbox, "cksum </seed")


def test_what_was_pushed_can_be_copied_built_on_and_pushed_again(aenv, registry, layout, tmp_path):
    image = layout.image(layout.busybox, [file("note", "kept")], config=["--config.env=A=b"])
    source, pushed = registry.push(image, "source:1"), f"{registry.direct}/pushed:1"
    aenv.run("pull", source)
    digest = aenv.json("push", source, pushed)["digest"]
    assert (
        skopeo(
            "inspect", "--tls-verify=false", "--format={{.Digest}}", f"docker://{pushed}"
        ).strip()
        == digest
    )
    with registry.gate.watching() as exchanges:
        assert aenv.json("push", source, f"{registry.address}/pushed:2")["digest"] == digest
    assert sum(it.method == "POST" for it in exchanges) == 1

    # By default skopeo compresses each layer, after which it can only be fetched whole.
    copy(f"docker://{pushed}", f"docker://{registry.direct}/exact:1", "--preserve-digests")
    copy(f"docker://{pushed}", f"oci-archive:{tmp_path}/copy.tar:1")
    copy(f"oci-archive:{tmp_path}/copy.tar", f"docker://{registry.direct}/compressed:1")
    (tmp_path / "Dockerfile").write_text(
        f"FROM {registry.direct}/exact:1\nRUN echo -n more >>/note"
    )
    aenv.run("build", tmp_path, "--tag=more")
    aenv.run("push", "more", f"{registry.direct}/more:1")
    for reference, note in [
        (f"{registry.direct}/exact:1", "kept"),
        (f"{registry.direct}/compressed:1", "kept"),
        (f"{tmp_path}/copy.tar", "kept"),
        (f"{registry.direct}/more:1", "keptmore"),
    ]:
        [name] = aenv.lines("start", "--cold", reference)
        assert aenv.lines("exec", name, "sh", "-c", "cat /note; echo $A") == [f"{note}b"]
    assert "does not exist" in aenv.complaint("push", "absent", pushed)


def test_sandboxes_on_a_native_image_outlast_faults_of_the_registry_and_the_cache(
    server, aenv, registry, layout
):
    contents = {name: os.urandom(4 * MIB) for name in "abc"}
    image = layout.image(layout.debian, [file(name, content) for name, content in contents.items()])
    source, reference = registry.push(image, "plain:1"), f"{registry.address}/native:1"
    aenv.run("pull", source)
    aenv.run("push", source, reference)
    plain = create(source)
    sums = {name: checksum(plain, f"/{name}") for name in contents}
    aenv.run("pull", reference)
    snapshot(create(reference), "on-native")
    [child] = fork(create("on-native"), 1)
    child.pause()

    faults = iter(["hang up", 503, "break off", 429])
    with registry.gate.watching(lambda _: next(faults, None)):
        assert checksum(connect(child), "/a") == sums["a"]
    assert next(faults, None) is None

    # The last holds only what starting the guest wrote.
    layer = registry.layers("native:1")[-2]
    with registry.damaged(layer, lambda it: bytes(len(it))):
        assert "Input/output error" in sh(child, "dd if=/c of=/dev/null iflag=direct 2>&1; true")
    assert checksum(child, "/c") == sums["c"]

    for chunk in (server.home / "cache").iterdir():
        host.run("shred", "--iterations=1", "--exact", chunk)
    assert checksum(child, "/c") == sums["c"]
