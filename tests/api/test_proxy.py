"""Traffic to a guest's own servers, and what it takes to send it."""

import http.client
import json
import socket

import httpx

from harness import PATIENCE, wait_for
from harness.guest import create, fork, start
from harness.server import assert_refused
from harness.tls import make_certificates

# Says what it was sent; or, for an upgrade or a POST, echoes each line as it comes.
SERVICE = """
import json, os, socket, socketserver, threading
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        first = self.rfile.readline().decode()
        lines = iter(lambda: self.rfile.readline().decode().strip(), "")
        headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
        if "upgrade" in headers:
            self.wfile.write(b"HTTP/1.1 101 OK\\r\\nConnection: upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n")
        elif first.startswith("POST"):
            self.wfile.write(b"HTTP/1.1 200 OK\\r\\nTransfer-Encoding: chunked\\r\\n\\r\\n")
        elif first.startswith("GET /headers"):
            many = "".join(f"x-{number}: answered\\r\\n" for number in range(900))
            return self.wfile.write(f"HTTP/1.0 200 OK\\r\\n{many}\\r\\n".encode())
        else:
            answer = json.dumps({"path": first.split()[1], **headers})
            return self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + answer.encode())
        for line in self.rfile:
            self.wfile.write(line)
for address in [("0.0.0.0", 8000), ("127.0.0.1", 8001), ("::1", 8002)]:
    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    server = Server(address, Handler)
    if address[1] == 8001 and os.path.exists("tls.pem"):
        import ssl
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("tls.pem")
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever).start()
print("listening", flush=True)
threading.Event().wait()
"""


def serving(sandbox=None, **options):
    sandbox = sandbox or create(**options)
    sandbox.files.write("service.py", SERVICE)
    service = start(sandbox, "python3 -S service.py")
    assert next(iter(service))[0].startswith("listening")
    service.disconnect()
    return sandbox


def get(server, sandbox, port, path="/", **headers):
    headers["Host"] = sandbox.get_host(port)
    return httpx.get(server.url + path, headers=headers, timeout=PATIENCE)


def test_any_port_is_reached_by_host_or_by_header_also_on_loopback(server):
    sandbox = serving()
    for port in [8000, 8001, 8002]:
        seen = get(server, sandbox, port, "/control/a%20b?c=d").json()
        assert (seen["path"], seen["host"]) == ("/control/a%20b?c=d", sandbox.get_host(port))

    by_header = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8001"}
    assert "x-api-key" not in server.api.get("/", headers=by_header).json()
    assert get(server, sandbox, 8000, **{"X-API-Key": "its own"}).json()["x-api-key"] == "its own"

    closed = get(server, sandbox, 8003)
    assert (closed.status_code, closed.json()["port"]) == (502, 8003)
    assert "port is not open" in closed.json()["message"]


def test_streams_and_upgrades_flow_both_ways_unbuffered_until_the_sandbox_ends(server):
    sandbox = serving()
    for port in [8000, 8001]:
        talk = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
        talk.putrequest("POST", "/", skip_host=True)
        talk.putheader("Host", sandbox.get_host(port))
        talk.putheader("Transfer-Encoding", "chunked")
        talk.endheaders(b"4\r\none\n\r\n")
        answer = talk.getresponse()
        assert answer.read(4) == b"one\n"
        talk.send(b"4\r\ntwo\n\r\n")
        assert answer.read(4) == b"two\n"
        talk.close()

    with socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE) as peer:
        head = f"Host: {sandbox.get_host(8001)}\r\nConnection: Upgrade\r\nUpgrade: websocket"
        peer.sendall(f"GET / HTTP/1.1\r\n{head}\r\n\r\n".encode())
        lines = peer.makefile("rb")
        assert b" 101 " in next(lines)
        assert b"upgrade: websocket\r\n" in [line.lower() for line in iter(lines.readline, b"\r\n")]
        peer.sendall(b"\xff not HTTP\n")
        assert next(lines) == b"\xff not HTTP\n"
        sandbox.kill()
        assert lines.read() == b""


def test_a_private_sandbox_wants_its_own_token_and_can_mask_its_host_and_hide_loopback(server):
    network = {"allow_public_traffic": False, "mask_request_host": "app.test:${PORT}"}
    sandbox = serving(network={**network, "expose_localhost_ports": False})
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    assert get(server, sandbox, 8000).status_code == 403
    assert get(server, fork(sandbox, 1)[0], 8000, **token).status_code == 403
    assert get(server, sandbox, 8001, **token).status_code == 502

    seen = get(server, sandbox, 8000, **token).json()
    assert (seen["host"], seen["x-forwarded-host"]) == ("app.test:8000", sandbox.get_host(8000))
    assert sandbox.traffic_access_token not in json.dumps(seen)


def test_a_signed_url_finds_its_sandbox(server):
    sandboxes = [create(), create()]
    for sandbox in sandboxes:
        files = {"file": sandbox.sandbox_id}
        httpx.post(sandbox.upload_url("a b+c"), files=files, timeout=PATIENCE).raise_for_status()
    for sandbox in sandboxes:
        assert httpx.get(sandbox.download_url("a b+c"), timeout=PATIENCE).text == sandbox.sandbox_id

    for url, cause in [
        (sandbox.download_url("a b+c").replace("path=a", "path=b"), "invalid signature"),
        (sandbox.upload_url("a b+c"), "invalid signature"),
        (
            sandbox.download_url("a b+c", use_signature_expiration=-60),
            "signature is already expired",
        ),
    ]:
        refusal = httpx.get(url, timeout=PATIENCE)
        assert (refusal.status_code, refusal.json()["message"]) == (401, cause)


def test_traffic_with_the_right_token_wakes_a_sandbox_that_asked_for_it(server):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = create(lifecycle=lifecycle, network={"allow_public_traffic": False})
    sandbox.files.write("note", "kept")
    sandbox.set_timeout(0)
    wait_for("the pause", lambda: server.state_of(sandbox) == "paused")

    assert get(server, sandbox, 49983, "/files?path=note").status_code == 401
    assert get(server, sandbox, 49983, "/health").status_code == 401
    assert get(server, sandbox, 8000).status_code == 403
    assert server.state_of(sandbox) == "paused"
    assert sandbox.files.read("note") == "kept"
    assert server.state_of(sandbox) == "running"


def test_tls_serves_the_api_and_the_proxy_with_h2_and_with_http1(server, tls):
    sandbox = serving()
    assert sandbox.get_host(8000) == f"8000-{sandbox.sandbox_id}.{tls.domain}"
    for http2, version in [(True, "HTTP/2"), (False, "HTTP/1.1")]:
        with httpx.Client(http2=http2, verify=tls.context(), timeout=PATIENCE) as client:
            assert client.get(f"https://api.{tls.domain}/health").status_code == 204
            cookies = [("Cookie", "a=1"), ("Cookie", "b=2")]
            answer = client.get(f"https://{sandbox.get_host(8001)}/a%20b?c", headers=cookies)
        seen = answer.json()
        assert (answer.http_version, seen["path"]) == (version, "/a%20b?c")
        assert (seen["host"], seen["cookie"]) == (sandbox.get_host(8001), "a=1; b=2")


def test_the_proxy_speaks_tls_to_the_ports_that_want_it(server, tmp_path):
    make_certificates(tmp_path)
    sandbox = create(network={"https_ports": [8000, 8001]})
    sandbox.files.write("tls.pem", "".join(path.read_text() for path in tmp_path.glob("server.*")))
    serving(sandbox)
    assert get(server, sandbox, 8001, "/secure").json()["path"] == "/secure"
    assert_refused(get(server, sandbox, 8000), 502, "httpsPorts")
    assert sandbox.get_info().network["https_ports"] == [8000, 8001]


def test_many_headers_pass_in_both_directions(server):
    sandbox = serving()
    headers = {f"x-{number}": "sent" for number in range(900)}
    assert headers.items() <= get(server, sandbox, 8000, **headers).json().items()
    assert get(server, sandbox, 8000, "/headers").headers["x-899"] == "answered"
