"""The one small client with which both sides talk to their guests."""

import base64
import http.client
import json
import struct

from harness import PATIENCE

PORT = 49983


def exchange(connection, method, path, body=None, headers=None):
    """One request on a connected socket, which it closes."""
    client = http.client.HTTPConnection("localhost")
    client.sock = connection
    connection.settimeout(PATIENCE)
    if isinstance(body, dict):
        body, headers = json.dumps(body), {"Content-Type": "application/json", **(headers or {})}
    with connection:
        client.request(method, path, body, headers or {})
        answer = client.getresponse()
        content = answer.read()
    if answer.status >= 300:
        raise RuntimeError(f"{method} {path}: {answer.status} {content.decode()}")
    return content


class Envd:
    def __init__(self, dial, headers):
        self.dial, self.headers = dial, headers

    def ping(self):
        exchange(self.dial(), "GET", "/health", headers=self.headers)

    def sh(self, script):
        """Runs it as the SDKs would, and gives its output."""
        start = json.dumps({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", script]}}).encode()
        headers = {"Content-Type": "application/connect+json", **self.headers}
        body = struct.pack(">BI", 0, len(start)) + start
        stream = exchange(self.dial(), "POST", "/process.Process/Start", body, headers)
        output, end = b"", None
        while stream:
            length = 5 + int.from_bytes(stream[1:5])
            event, stream = json.loads(stream[5:length]).get("event", {}), stream[length:]
            output += b"".join(map(base64.b64decode, event.get("data", {}).values()))
            end = event.get("end", end)
        if end is None or end.get("exitCode", 0):
            raise RuntimeError(f"{script!r} ended with {end}: {output.decode()}")
        return output.decode()
