"""Runs in a guest, and makes the requests of HTTP/2 that `curl` cannot. Prints each one's status."""

import socket
import ssl
import sys

from h2.connection import H2Connection
from h2.events import ResponseReceived

STREAMS_PER_CONNECTION = 100


class Client:
    def __init__(self, host, port):
        context = ssl.create_default_context()
        context.set_alpn_protocols(["h2"])
        connection = socket.create_connection((host, port))
        self.peer, self.host = context.wrap_socket(connection, server_hostname=host), host
        self.h2 = H2Connection()
        self.h2.initiate_connection()

    def post(self, path, trailers):
        stream = self.h2.get_next_available_stream_id()
        headers = {":method": "POST", ":scheme": "https", ":authority": self.host, ":path": path}
        self.h2.send_headers(stream, headers.items())
        self.h2.send_headers(stream, trailers.items(), end_stream=True)

    def print_statuses(self, count):
        while count:
            self.peer.sendall(self.h2.data_to_send())
            if not (data := self.peer.recv(65536)):
                sys.exit("the connection was closed")
            for event in self.h2.receive_data(data):
                if isinstance(event, ResponseReceived):
                    print(dict(event.headers)[b":status"].decode())
                    count -= 1


host, port, path, total = sys.argv[1:]
# All the connections stay open until the end.
clients = []
for first in range(0, int(total), STREAMS_PER_CONNECTION):
    clients.append(client := Client(host, int(port)))
    count = min(STREAMS_PER_CONNECTION, int(total) - first)
    for _ in range(count):
        client.post(path, {"authorization": "mine", "checksum": "7"})
    client.print_statuses(count)
