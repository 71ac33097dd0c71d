"""Asking the SDK for what the server lacks gives an error that names it, and makes nothing."""

import pytest
from e2b import Sandbox, SandboxException

PROXY = {"address": "proxy.aenv.test:1080"}
TOKENS = {"cloud": {"audience": "sts.aenv.test", "token_type": "JWT-SVID"}}

CREATES = {
    "iam": {"iam": {"tokens": TOKENS}},
    "mcp": {"mcp": {"time": {}}},
    "egressProxy": {"network": {"egress_proxy": PROXY}},
    # What the code interpreter's SDK asks for.
    "code.interpreter": {"template": "code-interpreter-v1"},
}


def refusal(name):
    return f"(?i)(?=.*not support).*{name}"


@pytest.mark.parametrize("name", CREATES)
def test_a_create_is_refused_by_name(server, name):
    with pytest.raises(SandboxException, match=refusal(name)):
        Sandbox.create(**CREATES[name])
    assert Sandbox.list().next_items() == []


def test_a_network_update_is_refused_by_name_and_changes_nothing(server):
    sandbox = Sandbox.create(network={"deny_out": ["203.0.113.0/24"]})
    with pytest.raises(SandboxException, match=refusal("egressProxy")):
        sandbox.update_network(CREATES["egressProxy"]["network"])
    assert sandbox.get_info().network["deny_out"] == ["203.0.113.0/24"]
