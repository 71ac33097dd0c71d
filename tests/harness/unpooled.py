"""An HTTP client that many threads can use at once."""

import ssl

import httpx

from harness import PATIENCE


class Unpooled(httpx.BaseTransport):
    """Gives each request a connection of its own.

    A pool of httpcore's can close a connection that it has just handed to another thread, whose
    request then hangs: https://github.com/encode/httpcore/issues/1110
    """

    # Made once, as it is slow to make.
    TLS = ssl.create_default_context()

    def handle_request(self, request):
        one_use = httpx.Limits(max_keepalive_connections=0)
        return httpx.HTTPTransport(self.TLS, limits=one_use).handle_request(request)


def client(url, **options):
    return httpx.Client(
        base_url=url, transport=Unpooled(), timeout=PATIENCE, trust_env=False, **options
    )
