"""The manual's examples run as they are written."""

import sys
import tomllib

from harness.checkout import CHECKOUT
from harness.clients import run
from harness.readme import snippets


def run_example(server, bare_environment, program):
    variables = bare_environment | server.sdk_variables | {"EXAMPLE_API_KEY": "sk-example"}
    return run([sys.executable, "-c", program], variables).splitlines()


def test_allowing_a_hostname(server, web, bare_environment):
    program = next(
        it for it in snippets(CHECKOUT / "docs/network.md") if "packages.example.com" in it
    )
    assert run_example(server, bare_environment, program) == [
        "200",
        "AgentENV: a connection to answers.example.com:80 was refused: that name is not allowed",
    ]


def test_calling_a_service(server, web, bare_environment):
    settings, program = snippets(CHECKOUT / "docs/services.md")
    services = lambda text: tomllib.loads(text)["network"]["services"]
    assert services(settings).items() <= services(server.config.read_text()).items()
    (sandbox_id, _) = run_example(server, bare_environment, program)
    assert web.take("X-Sandbox-Id") == [[sandbox_id]]


def test_using_a_secret(server, web, bare_environment):
    (program,) = snippets(CHECKOUT / "docs/secrets.md")
    assert run_example(server, bare_environment, program) == ["api.example.com 0"]
    assert web.take("Authorization") == [["Bearer sk-example"]]
