"""A proxy in front of a store or a registry, which counts what passes and can fail it."""

import http.client
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Exchange:
    method: str
    path: str
    range: str | None
    start: float
    end: float = float("inf")
    size: int = 0


def round_trips(exchanges):
    """The length of the longest chain in which each request starts after the one before has ended."""
    count, last_end = 0, 0
    for exchange in sorted(exchanges, key=lambda it: it.end):
        if exchange.start >= last_end:
            count, last_end = count + 1, exchange.end
    return count


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        gate = self.server
        exchange = Exchange(self.command, self.path, self.headers["Range"], time.monotonic())
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            # Its client has died, and the store would wait for the rest.
            self.close_connection = True
            return
        gate.exchanges.append(exchange)
        match fault := gate.fault(exchange):
            case "hang up":
                self.close_connection = True
                return
            case int(status):
                headers, answer = [("Content-Length", "0")], b""
            case _:
                status, headers, answer = self.ask_store(body)
        if fault == "break off":
            answer, self.close_connection = answer[: len(answer) // 2], True
        exchange.end, exchange.size = time.monotonic(), len(answer)
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(answer)

    def ask_store(self, body):
        return self.ask(self.server.store_port, body)

    def ask(self, port, body):
        store = http.client.HTTPConnection("127.0.0.1", port)
        store.request(self.command, self.path, body, dict(self.headers))
        reply = store.getresponse()
        answer, headers = reply.read(), reply.getheaders()
        store.close()
        if reply.chunked:
            headers = [it for it in headers if it[0] != "Transfer-Encoding"]
            headers.append(("Content-Length", str(len(answer))))
        return reply.status, headers, answer

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Gate(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, store_port, relay=Relay):
        super().__init__(("127.0.0.1", 0), relay)
        self.port, self.store_port = self.server_address[1], store_port
        self.exchanges, self.fault = [], lambda _: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that is killed, or gives up, leaves in the middle of an exchange."""

    @contextmanager
    def watching(self, fault=lambda _: None):
        """Gives the exchanges from now on. `fault` may give each a status, "hang up" or "break off"."""
        self.exchanges, self.fault = [], fault
        try:
            yield self.exchanges
        finally:
            self.exchanges, self.fault = [], lambda _: None
