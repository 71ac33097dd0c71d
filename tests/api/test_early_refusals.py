"""A refusal reaches a client that is still sending."""

import httpx

from harness import MIB, PATIENCE
from harness.guest import create
from harness.refusals import assert_early_refusals_arrive, early_refusals
from harness.server import assert_refused


def test_with_http1_and_the_connection_goes_on(server):
    assert_early_refusals_arrive(server, create())


def test_with_h2(server, tls):
    several_windows = bytes(2 * MIB)
    with httpx.Client(http2=True, verify=tls.context(), timeout=PATIENCE) as client:
        for path, headers, status, cause in early_refusals(server.key, create()):
            url = f"https://api.{tls.domain}{path}"
            answer = client.post(url, content=several_windows, headers=headers)
            assert answer.http_version == "HTTP/2"
            assert_refused(answer, status, cause)
