"""A repository that was written in version 2 opens whole. The fixture is never rewritten."""

import json
import shutil
from pathlib import Path

from e2b import Secret
from guest_side import curl, rule

from harness.guest import create, sh
from harness.server import own_server

FIXTURE = Path(__file__).with_name("repository-v2")
KEY = "00" * 32


def test_a_stored_volume_secret_and_authority_can_be_used(tmp_path, options, web):
    variables = {"SSL_CERT_FILE": str(web.authority), "AENV_SECRETS_KEY": KEY}
    with own_server(tmp_path, options, start=False, **variables) as server:
        server.home.mkdir(mode=0o700)
        shutil.copytree(FIXTURE, server.home / "repository")
        server.start()
        server.collect()

        rules = rule("api.cdn.test", Authorization="${e2b.secrets.key}")
        sandbox = create(volume_mounts={"/data": "data"}, network={"rules": rules})
        assert sh(sandbox, "cat /data/file") == "stored"
        assert curl(sandbox, "https://api.cdn.test") == ["api.cdn.test 0"]
        assert web.take("Authorization") == [["second"]]
        (secret,) = Secret.list().next_items()
        assert (secret.version, secret.metadata) == (2, {"owner": "tests"})

        (authority,) = FIXTURE.glob("authorities/*/*.json")
        trusted = sandbox.files.read("/usr/local/share/ca-certificates/aenv.crt")
        assert trusted == json.loads(authority.read_text())["value"]["certificate"]
