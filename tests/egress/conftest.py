"""A server that has services, and that trusts the authority of the sites in the world outside."""

import pytest
from e2b import Secret

from harness.server import own_server
from harness.web import Echo, serve_web
from harness.world import make_world


@pytest.fixture(scope="session")
def running_web(tmp_path_factory):
    with make_world() as outside, serve_web(outside, tmp_path_factory.mktemp("web")) as web:
        web.serve(("127.0.0.1", 30000))
        web.echo_port = web.serve(("127.0.0.1", 0), Echo)
        yield web


@pytest.fixture
def web(running_web):
    running_web.requests.clear()
    running_web.may_finish.clear()
    yield running_web
    running_web.may_finish.set()


@pytest.fixture(scope="session")
def running_server(running_web, pytestconfig, tmp_path_factory):
    services = f"""
        [network.services]
        model = {{ address = "127.0.0.1:30000", sandbox_header = "X-Sandbox-Id" }}
        echo = {{ address = "127.0.0.1:{running_web.echo_port}" }}
        down = {{ address = "127.0.0.1:9" }}
    """
    folder, roots = tmp_path_factory.mktemp("server"), str(running_web.authority)
    with own_server(folder, pytestconfig.option, services, False, SSL_CERT_FILE=roots) as server:
        server.lingers = pytestconfig.option.linger
        server.configure()
        server.start()
        yield server, server.holdings_when_settled()


@pytest.fixture
def server(server):
    yield server
    while secrets := Secret.list().next_items():
        for secret in secrets:
            Secret.destroy(secret.secret_id)
