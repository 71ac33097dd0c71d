"""Requests that are refused long before their bodies have been sent."""

import http.client
import json
from contextlib import closing

from harness import MIB, PATIENCE

# More than the sockets on its way can hold.
BODY = bytes(32 * MIB)


def early_refusals(key, sandbox):
    """The path and headers of a POST, with the status and the cause that it gets."""
    envd = sandbox.connection_config.sandbox_headers | {"Content-Type": "application/octet-stream"}
    return [
        ("/v2/sandboxes", {}, 401, "X-API-Key"),
        ("/v2/sandboxes", {"X-API-Key": key}, 413, "limit of 1048576 bytes"),
        ("/files?path=new", envd | {"E2b-Sandbox-Id": "i" * 20}, 502, "was not found"),
        ("/files?path=new", envd | {"E2b-Sandbox-Port": "9"}, 502, "port is not open"),
        ("/files?path=/tmp", envd, 400, "directory"),
    ]


def assert_early_refusals_arrive(service, sandbox):
    """This client reads nothing until it has sent all, so a reset would cost it the answer."""
    with closing(http.client.HTTPConnection("127.0.0.1", service.port, PATIENCE)) as client:
        client.connect()
        first_socket = client.sock
        for path, headers, status, cause in early_refusals(service.key, sandbox):
            for sized_or_chunked in [BODY, iter([BODY])]:
                client.request("POST", path, sized_or_chunked, headers)
                answer = client.getresponse()
                message = json.load(answer)["message"]
                assert answer.status == status and cause in message, message
        assert client.sock is first_socket
