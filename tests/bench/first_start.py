"""From an image that no node has seen to its first command, beside the last release."""

import gzip
import hashlib
import itertools
import json
import os
import random
import tarfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench.sampling import NotMeasurableError, interleave, row, timed
from harness import MIB, layouts, registries, wait_for
from harness.cli import Aenv
from harness.guest import each
from harness.server import Server

# The files and the MiB of each layer above Debian's: a toolchain, libraries, a repository, a patch.
LAYERS = [(9000, 400), (22_000, 440), (4000, 80), (20, 1)]
FILES_PER_FOLDER = 12
TYPES = "application/vnd.oci.image"


def made_up_layer(name, count, size, real_bytes):
    """As in real images, most files are small and a few have most of the bytes."""
    chance = random.Random(name)
    weights = [min(chance.lognormvariate(0, 2), 20_000) for _ in range(count)]
    scale = size / sum(weights)
    for number, weight in enumerate(weights):
        folder = f"opt/{name}/{number // FILES_PER_FOLDER**2}/{number // FILES_PER_FOLDER}"
        if number % FILES_PER_FOLDER == 0:
            yield layouts.folder(folder)
        length = min(int(weight * scale), len(real_bytes))
        start = chance.randint(0, len(real_bytes) - length)
        yield layouts.file(f"{folder}/file-{number}.py", real_bytes[start : start + length])


def upload(registry, content, kind):
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    place = registry.api.post("/unseen/blobs/uploads/").raise_for_status().headers["location"]
    registry.api.put(f"{place}&digest={digest}", content=content).raise_for_status()
    return {"mediaType": f"{TYPES}.{kind}", "digest": digest, "size": len(content)}


def upload_layer(registry, archive):
    """Gives its descriptor and its diff id."""
    descriptor = upload(registry, gzip.compress(archive, 1), "layer.v1.tar+gzip")
    return descriptor, f"sha256:{hashlib.sha256(archive).hexdigest()}"


def unseen_image(registry, tag, layers):
    """It has a bottom layer of its own, so that nothing made for another image serves for it."""
    own = upload_layer(registry, layouts.archive([layouts.file("unseen", str(tag))]))
    descriptors, diff_ids = zip(own, *layers, strict=True)
    config = {"os": "linux", "architecture": "amd64", "rootfs": {"diff_ids": diff_ids}}
    manifest = {"schemaVersion": 2, "mediaType": registries.MANIFEST, "layers": descriptors}
    manifest["config"] = upload(registry, json.dumps(config).encode(), "config.v1+json")
    headers = {"Content-Type": registries.MANIFEST}
    registry.api.put(f"/unseen/manifests/{tag}", json=manifest, headers=headers).raise_for_status()
    return f"{registry.direct}/unseen:{tag}"


@contextmanager
def server_of_release(rig):
    release = Path(os.environ["AENV_RELEASE"])
    server = Server(rig.new_folder(), rig.options.engine, rig.options.disk_export, pool=True)
    server.bin, server.variables = release / "bin", {"AENV_ASSETS": str(release / "assets")}
    # The release has no setting that turns lingering off.
    server.lingers = True
    server.configure()
    try:
        server.start()
        yield server
    finally:
        server.stop()


def first_start(rig):
    """Each server has started a small image before, as any node that is in use has."""
    if "AENV_RELEASE" not in os.environ:
        raise NotMeasurableError("there is no release: run `cargo xtask bench first_start`")
    debian = Path(os.environ["AENV_CLIENTS"], "debian.tar")
    real_bytes, tags = debian.read_bytes(), itertools.count()
    divisor = rig.scaled(1, in_lab=8)
    with tarfile.open(debian) as root:
        files = len(root.getmembers()) + sum(count // divisor for count, _ in LAYERS)

    def upload_made_up(numbered):
        number, (count, mib) = numbered
        members = made_up_layer(
            f"layer-{number}", count // divisor, mib * MIB // divisor, real_bytes
        )
        return upload_layer(registry, layouts.archive(members, tarfile.USTAR_FORMAT))

    def sample(server, layers):
        aenv, image = Aenv(server, rig.folder), unseen_image(registry, next(tags), layers)

        def start():
            (sandbox,) = aenv.lines("start", "--cold", image, timeout=3600)
            aenv.run("exec", sandbox, "--", "test", "-s", "/unseen", "-a", "-x", "/bin/bash")

        time, _ = timed(start)
        wait_for("its commits", lambda: not server.staged())
        server.delete_all()
        return time / 1000

    with ExitStack() as stack:
        registry = stack.enter_context(registries.serve(rig.new_folder()))
        servers = [rig.server, stack.enter_context(server_of_release(rig))]
        layers = [
            upload_layer(registry, real_bytes),
            *each(upload_made_up, list(enumerate(LAYERS))),
        ]
        for server in servers:
            sample(server, layers[:1])
        sides = [lambda server=server: sample(server, layers) for server in servers]
        samples = interleave(rig.samples(2), *sides, warm_up=0)
    mib = len(real_bytes) // MIB + sum(mib for _, mib in LAYERS) // divisor
    return row("s", *samples, files=files, mib=mib)
