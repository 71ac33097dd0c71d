"""Registries that want more than a password, and the way to them."""

import json
from urllib.parse import parse_qs

import pytest

from harness.gate import Gate, Relay
from harness.proxy import forward_proxy


class Guarded(Relay):
    """A stand-in for ECR and its like, by their documentation. Only its latest token is valid."""

    def ask_store(self, body):
        gate, given = self.server, self.headers["Authorization"]
        if self.path.startswith("/token"):
            return self.issue(body)
        if given == f"Bearer {gate.token}":
            return super().ask_store(body)
        if given:
            return gate.expired_status, [("Content-Length", "0")], b""
        challenge = f'Bearer realm="http://127.0.0.1:{gate.port}/token",service="test"'
        return 401, [("Content-Length", "0"), ("WWW-Authenticate", challenge)], b""

    def issue(self, body):
        gate, form = self.server, parse_qs(body.decode())
        wanted = {"grant_type": ["refresh_token"], "refresh_token": [gate.identity_token]}
        if gate.identity_token and any(form.get(name) != it for name, it in wanted.items()):
            return 401, [("Content-Length", "0")], b""
        grant = json.dumps({"access_token": str(gate.token), "expires_in": 43200}).encode()
        return 200, [("Content-Length", str(len(grant)))], grant


@pytest.fixture
def guarded(registry):
    with Gate(registry.gate.store_port, Guarded) as gate:
        gate.token, gate.expired_status, gate.identity_token = 1, 401, None
        gate.address = f"127.0.0.1:{gate.port}"
        yield gate


@pytest.mark.parametrize("status", [403, 400])
def test_a_token_that_has_expired_is_fetched_again(aenv, busybox, guarded, status):
    aenv.run("pull", f"{guarded.address}/busybox:1")
    guarded.token, guarded.expired_status = 2, status
    aenv.run("pull", "--update", f"{guarded.address}/busybox:1")


def test_an_identity_token_is_exchanged_and_is_not_sent_as_a_password(
    aenv, busybox, guarded, tmp_path
):
    guarded.identity_token = "a refresh&token"
    saved = {"auth": "MDAwMDAwMDA6", "identitytoken": guarded.identity_token}
    (tmp_path / "docker").mkdir()
    (tmp_path / "docker/config.json").write_text(json.dumps({"auths": {guarded.address: saved}}))
    aenv.run("pull", f"{guarded.address}/busybox:1")
    assert {it.method for it in guarded.exchanges if "/token" in it.path} == {"POST"}


def test_the_server_goes_through_the_proxy_except_where_it_is_told_not_to(
    server, aenv, registry, busybox
):
    hosts = dict.fromkeys(["registry.test", "direct.test"], registry.gate.port)
    with forward_proxy(hosts) as proxy:
        server.variables = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], proxy.url)
        server.variables["NO_PROXY"] = "direct.test"
        try:
            with server.configured(f"[images]\nplain_http = {list(hosts)}"):
                aenv.run("pull", "registry.test/busybox:1")
                with proxy.watching() as exchanges:
                    aenv.run("pull", "direct.test/busybox:1", status=1)
                    aenv.run("pull", busybox)
                    assert not exchanges
                server.variables = {}
        finally:
            server.variables = {}
