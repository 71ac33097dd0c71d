"""Secrets and services work on whichever node a sandbox runs."""

import secrets
import subprocess
from contextlib import ExitStack

from e2b import Secret
from helpers import create_on

from harness import wait_for
from harness.guest import connect, sh
from harness.web import serve_web

MODEL, API = "model.aenv.internal", "api.cdn.test"
# The folders of the bucket that have anything but layers.
DOCUMENTS = ["authorities", "names", "sandboxes", "secrets", "steps"]


def test_a_sandbox_keeps_its_secret_and_its_service_when_it_moves(
    cluster, gateway, world, tmp_path
):
    with ExitStack() as stack:
        web = stack.enter_context(serve_web(world, tmp_path))
        port = web.serve(("127.0.0.1", 0))
        service = f'services.model = {{ address = "127.0.0.1:{port}", sandbox_header = "Caller" }}'
        for node in cluster.nodes:
            node.variables["SSL_CERT_FILE"] = str(web.authority)
            stack.callback(node.variables.pop, "SSL_CERT_FILE")
            stack.enter_context(node.configured(service))
        cluster.await_ready()

        key = Secret.fill(Secret.create("key", value := secrets.token_hex(16)))
        stack.callback(Secret.destroy, "key")
        rules = {API: [{"transform": {"headers": {"Key": key}}}]}
        first = cluster.nodes[0]
        sandbox = create_on(first, network={"allow_out": [MODEL], "rules": rules})
        bundle = sh(sandbox, "cksum $SSL_CERT_FILE")
        gateway.api.post(f"/nodes/{first.id}/drain").raise_for_status()
        stack.callback(gateway.api.delete, f"/nodes/{first.id}/drain")
        sh(connect(sandbox), f"curl -sf https://{API} {MODEL}:{port}")
        assert (
            cluster.node_of(sandbox) is not first and sh(sandbox, "cksum $SSL_CERT_FILE") == bundle
        )
        assert [it.headers["Caller"] for it in web.requests] == [None, sandbox.sandbox_id]
        assert web.take("Key") == [[value], []]

        # The first has each part's home and log.
        folders = [cluster.folders.getbasetemp(), cluster.etcd.data.name]
        search = ["grep", "-rlF", "--devices=skip", "--exclude-dir=exports"]
        found = lambda text: subprocess.run(
            [*search, text, *folders], capture_output=True, check=False
        ).stdout.decode()
        assert cluster.etcd.data.name in found(sandbox.sandbox_id)
        assert found(value) == ""
        bucket = cluster.bucket
        names = [f"{it}/{name}" for it in DOCUMENTS for name in bucket.sizes(it)]
        stored = b"".join(map(bucket.read, names))
        assert b'"sealed"' in stored and value.encode() not in stored

        Secret.update("key", "next", **first.sdk_options)
        is_updated = lambda: (
            sh(sandbox, f"curl -sf https://{API}") and web.take("Key") == [["next"]]
        )
        wait_for("the other node to have the next value", is_updated)
