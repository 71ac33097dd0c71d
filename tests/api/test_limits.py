"""Each documented limit holds up to its value, and past it is refused by name."""

import http.client
import json
import socket
from contextlib import ExitStack, closing

from harness import MIB, PATIENCE, wait_for
from harness.guest import create, sh, start
from harness.server import assert_refused


def entries(count, size):
    """`count` names and values, of `size` bytes in all."""
    return {f"V{i:04}": "x" * (size // count - 5) for i in range(count)}


def test_bodies_metadata_and_variables(server):
    def post(**body):
        return server.api.post("/v2/sandboxes", json={"templateID": "base", **body})

    assert_refused(post(padding="x" * MIB), 413, "limit of 1048576 bytes")
    endless = server.api.post("/v2/sandboxes", content=iter([b" " * MIB, b"{}"]))
    assert_refused(endless, 413, "limit of 1048576 bytes")
    for body, cause in [
        ({"metadata": entries(257, 2000)}, "entries of metadata are more than the limit of 256"),
        ({"metadata": entries(1, 65537)}, "bytes of metadata are more than the limit of 65536"),
        ({"envVars": entries(1025, 9000)}, "variables are more than the limit of 1024"),
        ({"envVars": entries(8, 524296)}, "bytes of variables are more than the limit of 524288"),
        ({"envVars": entries(1, 131071)}, "128 KiB"),
    ]:
        assert_refused(post(**body), 400, cause)
    assert not server.vmms()

    fullest = create(metadata=entries(256, 65536), envs=entries(1024, 524288))
    assert sh(fullest, "env | grep -c ^V") == "1024"
    inherited = post(templateID=fullest.create_snapshot().snapshot_id, envVars={"ONE": "more"})
    assert_refused(inherited, 400, "variables are more than the limit of 1024")


def test_connections_to_one_sandbox(server):
    def health(sandbox):
        return server.api.get("/health", headers={"E2b-Sandbox-Id": sandbox.sandbox_id})

    with server.configured("[limits]\nmax_connections_per_sandbox = 2"):
        busy, other = create(), create()
        held = [start(busy, "exec sleep infinity") for _ in range(2)]
        assert_refused(health(busy), 429, "limit of 2 connections (max_connections_per_sandbox)")
        assert health(other).status_code == 204
        held[0].disconnect()
        wait_for("room for one more", lambda: health(busy).status_code == 204)


def test_connections_to_the_server(server):
    def ask(stack, body=None):
        client = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
        stack.enter_context(closing(client)).request("GET", "/health", body)
        answer = client.getresponse()
        return answer.status, answer.read()

    with server.configured("[limits]\nmax_connections = 4"):
        with ExitStack() as stack:
            for _ in range(4):
                wait_for("a connection", lambda: ask(stack)[0] == 204)
            status, body = ask(stack, bytes(32 * MIB))
        assert status == 429
        assert "limit of 4 connections (max_connections)" in json.loads(body)["message"]
        wait_for("room again", server.is_healthy)

        # A connection that never asks for anything does not keep its place.
        with socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE) as silent:
            assert silent.recv(1) == b""
