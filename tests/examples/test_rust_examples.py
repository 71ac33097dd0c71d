"""The programs in the crates' `examples`, which embed them."""

import json
import os
import re
import signal
import subprocess

import pytest

from harness import PATIENCE, host
from harness.checkout import built
from harness.clients import run
from harness.guest import create, fork, sh, snapshot
from harness.service import Service


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """One for all, so that `base` is built once."""
    yield (folder := tmp_path_factory.mktemp("embedded"))
    assert host.mounts_under(folder) == []
    host.run("rm", "-r", folder)


def test_a_node_in_another_process_forks_a_sandbox_with_no_http(home):
    output = run([built("examples/fork"), home, os.environ["AENV_ASSETS"]], os.environ)
    assert len(set(re.findall(r"^(\w+): prepared once$", output, re.MULTILINE))) == 3


def test_the_router_serves_the_sdk_from_another_application(home, tmp_path):
    class Application(Service):
        def spawn(self):
            command = [built("examples/mount"), home, os.environ["AENV_ASSETS"], self.url[7:]]
            with self.log.open("w") as log:
                variables = os.environ | {"AENV_API_KEY": self.key}
                self.process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)

    application = Application(tmp_path)
    try:
        application.start()
        parent = create(**application.sdk_options)
        sh(parent, "echo mounted > note")
        assert sh(fork(parent, 1)[0], "cat note") == "mounted"
        assert application.api.get("/app/count").json() == 2
        application.delete_all()
    finally:
        status = application.end(signal.SIGINT)
    assert status == 0, application.log.read_text()


def test_a_snapshots_layers_read_as_the_disk_that_its_guest_wrote(server, tmp_path):
    sandbox = create()
    sh(sandbox, "echo in the top layer > note; sync")
    snapshot(sandbox, "written")
    named = json.loads((server.home / "repository/names/written/default.json").read_text())
    layers = [tmp_path / f"{it}.lsmt" for it in named["manifest"]["disk"]]
    for layer in layers:
        file = named["files"][layer.name]
        host.run("cp", server.home / "repository/blobs" / file["sha256"], layer)
        os.truncate(layer, file["size"])

    disk = tmp_path / "disk"
    output = run([built("examples/read_stack"), disk, *layers], {})
    assert len(layers) > 1 and f"The disk has {named['manifest']['disk_size']} bytes" in output
    # Replays the journal.
    subprocess.run(["e2fsck", "-p", disk], check=False, timeout=PATIENCE)
    assert host.run("debugfs", "-R", "cat /home/user/note", disk) == "in the top layer\n"
    host.run("rm", disk, *layers)
