"""A refusal reaches a client that is still sending."""

import http.client
from contextlib import closing

import httpx

from harness import MIB, PATIENCE, wait_for
from harness.guest import create, start
from harness.refusals import BODY, assert_early_refusals_arrive, early_refusals
from harness.server import assert_refused

# Refuses a request, and then neither reads nor closes.
DEAF = """
import signal, socket
server = socket.create_server(("", 8000))
print("listening", flush=True)
peer = server.accept()[0]
peer.recv(1)
peer.sendall(b"HTTP/1.1 413 No\\r\\nContent-Length: 9\\r\\n\\r\\ntoo large")
signal.pause()
"""


def connection_to(server):
    return closing(http.client.HTTPConnection("127.0.0.1", server.port, PATIENCE))


def test_with_http1_and_the_connection_goes_on(server):
    assert_early_refusals_arrive(server, create())


def test_a_client_that_asked_first_need_not_send_its_body(server):
    with connection_to(server) as client:
        asking = {"Expect": "100-continue", "Content-Length": str(MIB)}
        client.request("POST", "/v2/sandboxes", headers=asking)
        answer = client.getresponse()
        assert (answer.status, answer.headers["Connection"]) == (401, "close")
        client.request("GET", "/health")
        assert client.getresponse().status == 204


def test_from_a_server_in_the_guest_that_reads_no_more(server):
    sandbox = create()
    sandbox.files.write("deaf.py", DEAF)
    deaf = start(sandbox, "python3 -S deaf.py")
    assert next(iter(deaf))[0].startswith("listening")
    deaf.disconnect()
    with connection_to(server) as client:
        client.request("POST", "/", BODY, {"Host": sandbox.get_host(8000)})
        answer = client.getresponse()
        assert (answer.status, answer.read()) == (413, b"too large")
    wait_for("the proxy to let go", lambda: server.metrics()["aenv_proxy_connections"] == 0)


def test_with_h2(server, tls):
    several_windows = bytes(2 * MIB)
    with httpx.Client(http2=True, verify=tls.context(), timeout=PATIENCE) as client:
        for path, headers, status, cause in early_refusals(server.key, create()):
            url = f"https://api.{tls.domain}{path}"
            answer = client.post(url, content=several_windows, headers=headers)
            assert answer.http_version == "HTTP/2"
            assert_refused(answer, status, cause)
