"""A server that the test has not started itself, such as an installed service."""

import httpx

from harness import wait_for
from harness.guest import ask, create, fork, start_keeper
from harness.unpooled import client


class Endpoint:
    def __init__(self, port, key):
        self.url = f"http://127.0.0.1:{port}"
        self.api = client(self.url, headers={"X-API-Key": key})
        self.sdk_options = {"api_key": key, "api_url": self.url, "sandbox_url": self.url}

    def await_health(self, is_alive=lambda: True):
        def is_healthy():
            assert is_alive()
            try:
                return self.api.get("/health").is_success
            except httpx.TransportError:
                return False

        wait_for("the server", is_healthy)

    def fork_with_a_secret(self):
        """Gives a child that has `secret` in its memory, from its parent."""
        parent = create(**self.sdk_options)
        start_keeper(parent)
        ask(parent, "(secret := 'inherited')")
        (child,) = fork(parent, 1)
        parent.kill()
        assert ask(child, "secret") == "inherited"
        return child
