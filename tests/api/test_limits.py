"""Each documented limit holds up to its value, and past it is refused by name."""

import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
from e2b import InvalidArgumentException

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
    key = {"X-API-Key": server.key}

    def ask(stack, body=None):
        client = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
        stack.enter_context(closing(client)).request("GET", "/node", body, key)
        answer = client.getresponse()
        return answer.status, answer.read()

    with server.configured("[limits]\nmax_connections = 4"):
        with ExitStack() as stack:
            for _ in range(4):
                wait_for("a connection", lambda: ask(stack)[0] == 200)
            status, body = ask(stack, bytes(32 * MIB))
        assert status == 429
        assert "limit of 4 connections (max_connections)" in json.loads(body)["message"]
        wait_for("room again", server.is_healthy)

        # A connection that never asks for anything does not keep its place.
        with socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE) as silent:
            assert silent.recv(1) == b""


def test_connections_without_a_key_lock_nobody_out(server):
    with server.configured("[limits]\nmax_connections = 16"), ExitStack() as stack:
        address, over = ("127.0.0.1", server.port), threading.Event()
        strangers = [stack.enter_context(socket.create_connection(address)) for _ in range(64)]
        request = b"GET /node HTTP/1.1\r\nHost: aenv\r\n\r\n"

        def keep_asking():
            """So that no time limit frees their places."""
            while not over.wait(0.5):
                for stranger in strangers[::2]:
                    with suppress(OSError):
                        stranger.sendall(request)

        # The others stay silent, or stop in the middle of a request.
        for stranger in strangers[1::4]:
            with suppress(OSError):
                stranger.sendall(request[:20])
        stack.enter_context(ThreadPoolExecutor(1)).submit(keep_asking)
        stack.callback(over.set)
        assert server.answers()
        assert sh(create(), "echo let in") == "let in"


def test_a_listing_past_its_limit_names_that_limit(server):
    sandbox = create()
    # Hard links in memory are the quickest entries to make, and a file can have only so many.
    fill = "import os; [os.link(f'/dev/shm/{n % 9}', f'/dev/shm/e{n}') for n in range(200_000)]"
    script = (
        f'mount -o remount,nr_inodes=1m /dev/shm; touch /dev/shm/{{0..8}}; python3 -Sc "{fill}"'
    )
    sh(sandbox, script, user="root")
    with pytest.raises(InvalidArgumentException, match="limit of 200000 entries"):
        sandbox.files.list("/dev/shm", request_timeout=PATIENCE)
