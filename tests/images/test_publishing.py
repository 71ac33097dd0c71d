"""What `aenv push` makes public, and what it keeps back."""

import os

from harness.guest import create, sh, snapshot


def test_only_the_images_and_the_builds_variables_are_published(aenv, registry, layout, tmp_path):
    image = layout.image(layout.debian, config=["--config.env=OF_IMAGE=1"])
    (tmp_path / "Dockerfile").write_text(f"FROM {registry.push(image, 'source:1')}\nENV OF_BUILD=2")
    aenv.run("build", tmp_path, "--tag=built")
    snapshot(create("built", envs={"API_KEY": "secret", "OF_BUILD": "secret"}), "used")
    aenv.run("push", "used", f"{registry.direct}/used:1")
    published = registry.variables("used:1")
    assert {"OF_IMAGE=1", "OF_BUILD=2"} <= set(published) and "secret" not in str(published)


def test_no_deleted_or_overwritten_file_is_published(aenv, registry, debian):
    aenv.run("pull", debian)
    sandbox = create(debian)
    # Random bytes stand in a layer as they are, however that is compressed.
    deleted, overwritten, reused, kept = (os.urandom(1 << 16) for _ in range(4))
    sandbox.files.write("/deleted", deleted)
    sandbox.files.write("/overwritten", overwritten)
    snapshot(sandbox, "earlier")
    sandbox.files.write("/overwritten", kept)
    sh(sandbox, "rm /deleted", user="root")
    # As on Firecracker, which has no discard. Then a new file reserves the blocks of a deleted one.
    sh(sandbox, "mount -o remount,nodiscard /; sync", user="root")
    sandbox.files.write("/reused", reused)
    sh(sandbox, "sync; rm /reused; sync; fallocate -l 64K /reserved", user="root")
    snapshot(sandbox, "cleaned")
    aenv.run("push", "cleaned", reference := f"{registry.direct}/cleaned:1")

    digests = [layer["digest"] for layer in registry.layers("cleaned:1")]
    blobs = b"".join(registry.api.get(f"/cleaned/blobs/{it}").content for it in digests)
    assert [it[1000:1032] in blobs for it in [deleted, overwritten, reused]] == [False] * 3
    assert kept[1000:1032] in blobs
    aenv.run("pull", reference)
    assert create(reference).files.read("/overwritten", format="bytes") == kept
