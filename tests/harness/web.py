"""Web sites in the world outside, all at the same addresses, as on a CDN."""

import socketserver
import ssl
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived, StreamEnded, TrailersReceived

from harness.tls import make_certificates

# Its certificate is good for these alone.
NAMES = ["*.cdn.test", "api.example.com", "packages.example.com"]
HTTP_PORTS, HTTPS_PORTS = [80, 8000], [443, 8443]
H2_PORT, H2_TLS_PORT, ECHO_PORT = 9080, 9443, 7


@dataclass
class Request:
    path: str
    headers: Message
    # The address of the world that it came to.
    address: str


class Site(SimpleHTTPRequestHandler):
    """Notes each request, and never echoes a header but `Host`."""

    protocol_version = "HTTP/1.1"

    def __init__(self, connection, client, server):
        self.web = server.web
        with suppress(OSError):
            super().__init__(connection, client, server, directory=self.web.files)

    def do_GET(self):
        self.web.requests.append(Request(self.path, self.headers, self.request.getsockname()[0]))
        if self.path.startswith("/files/"):
            self.path = self.path.removeprefix("/files")
            super().do_GET()
        elif self.path == "/slow":
            self.begin(len("first\nlast\n"))
            self.wfile.write(b"first\n")
            self.web.may_finish.wait()
            self.wfile.write(b"last\n")
        elif self.headers["Upgrade"]:
            self.send_response(101)
            self.send_header("Connection", "upgrade")
            self.send_header("Upgrade", self.headers["Upgrade"])
            self.end_headers()
            self.wfile.write(self.rfile.readline().upper())
            self.close_connection = True
        else:
            length = len(self.rfile.read(int(self.headers["Content-Length"] or 0)))
            self.begin(len(body := f"{self.headers['Host']} {length}".encode()))
            self.wfile.write(body)

    do_POST = do_TRACE = do_GET

    def begin(self, length):
        self.send_response(200)
        self.send_header("Content-Length", length)
        self.end_headers()

    def log_message(self, *_):
        pass


class H2Site(socketserver.BaseRequestHandler):
    """Notes a request's trailers among its headers. Its answer to `/slow` begins, and never ends."""

    def handle(self):
        requests = defaultdict(Message)
        h2 = H2Connection(H2Configuration(client_side=False, header_encoding="utf-8"))
        with suppress(OSError):
            # A server in the clear waits for its client, as one that also has HTTP/1.1 must.
            data = self.request.recv(65536)
            h2.initiate_connection()
            while data:
                for event in h2.receive_data(data):
                    if isinstance(event, RequestReceived | TrailersReceived):
                        for name, value in event.headers:
                            requests[event.stream_id][name] = value
                    elif isinstance(event, StreamEnded):
                        self.answer(h2, event.stream_id, requests.pop(event.stream_id))
                self.request.sendall(h2.data_to_send())
                data = self.request.recv(65536)

    def answer(self, h2, stream, headers):
        address = self.request.getsockname()[0]
        self.server.web.requests.append(Request(headers[":path"], headers, address))
        h2.send_headers(stream, [(":status", "200")])
        if headers[":path"] != "/slow":
            h2.send_data(stream, f"h2 {headers[':authority']}".encode(), end_stream=True)


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError):
            while data := self.request.recv(65536):
                self.request.sendall(data)


class Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, web, address, handler, context=None):
        self.web = web
        super().__init__(address, handler)
        if context:
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )

    def server_bind(self):
        # The base class would look up its own name.
        socketserver.TCPServer.server_bind(self)


class Web(ExitStack):
    """Whatever it serves ends with it."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.files, self.authority = folder, folder / "files", folder / "ca.pem"
        self.requests, self.may_finish = [], threading.Event()
        self.files.mkdir()
        make_certificates(folder, ",".join(f"DNS:{name}" for name in NAMES))

    def context(self, protocol):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.folder / "server.pem", self.folder / "server.key")
        context.set_alpn_protocols([protocol])
        return context

    def serve(self, address, handler=Site, context=None):
        """In this thread's namespace. Gives the port."""
        listener = self.enter_context(Listener(self, address, handler, context))
        threading.Thread(target=listener.serve_forever, args=[0.05]).start()
        self.callback(listener.shutdown)
        return listener.server_address[1]

    def serve_outside(self):
        for port in HTTP_PORTS:
            self.serve(("", port))
        for port in HTTPS_PORTS:
            self.serve(("", port), context=self.context("http/1.1"))
        self.serve(("", H2_PORT), H2Site)
        self.serve(("", H2_TLS_PORT), H2Site, self.context("h2"))
        self.serve(("", ECHO_PORT), Echo)

    def take(self, header):
        """Each value of `header` in each request since the last call."""
        requests, self.requests = self.requests, []
        return [request.headers.get_all(header, []) for request in requests]


@contextmanager
def serve_web(outside, folder):
    """`outside` is what `make_world` gives."""
    with Web(folder) as web:
        outside.submit(web.serve_outside).result()
        try:
            yield web
        finally:
            web.may_finish.set()
