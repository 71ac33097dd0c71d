"""Asking the SDK for what the server lacks gives an error that names it, and makes nothing."""

import pytest
from e2b import (
    Sandbox,
    SandboxException,
    Secret,
    SecretException,
    Volume,
    VolumeException,
)

RULES = {"api.aenv.test": [{"transform": {"headers": {"X-Key": "value"}}}]}
PROXY = {"address": "proxy.aenv.test:1080"}
TOKENS = {"cloud": {"audience": "sts.aenv.test", "token_type": "JWT-SVID"}}

CREATES = {
    "volumeMounts": {"volume_mounts": {"/data": "data"}},
    "iam": {"iam": {"tokens": TOKENS}},
    "mcp": {"mcp": {"time": {}}},
    "rules": {"network": {"allow_out": list(RULES), "deny_out": ["0.0.0.0/0"], "rules": RULES}},
    "egressProxy": {"network": {"egress_proxy": PROXY}},
    # What the code interpreter's SDK asks for.
    "code.interpreter": {"template": "code-interpreter-v1"},
}

CALLS = {
    "volume create": lambda: Volume.create("data"),
    "volume list": Volume.list,
    "volume connect": lambda: Volume.connect("data"),
    "volume destroy": lambda: Volume.destroy("data"),
    "secret create": lambda: Secret.create("key", "value"),
    "secret list": lambda: Secret.list().next_items(),
    "secret info": lambda: Secret.get_info("key"),
    "secret destroy": lambda: Secret.destroy("key"),
}

REFUSALS = (SandboxException, VolumeException, SecretException)


def refusal(name):
    return f"(?i)(?=.*not support).*{name}"


@pytest.mark.parametrize("name", CREATES)
def test_a_create_is_refused_by_name(server, name):
    with pytest.raises(SandboxException, match=refusal(name)):
        Sandbox.create(**CREATES[name])
    assert Sandbox.list().next_items() == []


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_refused_by_name(server, name):
    with pytest.raises(REFUSALS, match=refusal(name.split()[0])):
        CALLS[name]()


def test_a_network_update_is_refused_by_name_and_changes_nothing(server):
    sandbox = Sandbox.create(network={"deny_out": ["203.0.113.0/24"]})
    for name in ["rules", "egressProxy"]:
        with pytest.raises(SandboxException, match=refusal(name)):
            sandbox.update_network(CREATES[name]["network"])
    assert sandbox.get_info().network["deny_out"] == ["203.0.113.0/24"]
