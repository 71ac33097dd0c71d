"""Registries that refuse, fail or lie, and images that cannot be used. None may poison the cache."""

import itertools
import json
import os

import pytest
from e2b import Template

from harness import MIB, registries
from harness.gate import Gate, Relay
from harness.guest import create
from harness.layouts import archive, file, hard_link
from harness.registries import LOGIN, PASSWORD, USER, blob_bytes


@pytest.fixture
def task(registry, layout, request):
    """An image whose last layer is its own: the reference, that layer, and what is in it."""
    content, name = os.urandom(MIB), f"{request.node.originalname}:1"
    reference = registry.push(layout.image(layout.busybox, [file("own", content)]), name)
    return reference, registry.layers(name)[-1], content


def failure(aenv, *arguments):
    [row] = aenv.json("pull", *arguments, status=1)
    assert [line.split()[0] for line in aenv.lines("template", "list")[1:]] == ["base:default"]
    return row["error"]


def assert_pulls(aenv, reference, content):
    aenv.run("pull", reference)
    assert create(reference).files.read("/own", format="bytes") == content


def test_a_damaged_layer_is_named_and_a_repaired_one_pulls(aenv, registry, task):
    reference, layer, content = task
    for change, cause in [
        (lambda it: it[:5000] + bytes([it[5000] ^ 1]) + it[5001:], "wrong digest"),
        (lambda it: it[: len(it) // 2], "truncated"),
        (lambda it: it + b"more", "more than"),
    ]:
        with registry.damaged(layer, change):
            error = failure(aenv, reference)
        assert cause in error and layer["digest"] in error
    assert_pulls(aenv, reference, content)


def test_a_registry_that_keeps_failing_is_reported(aenv, registry, task):
    reference, layer, content = task
    for fault, cause in [
        (401, "401 Unauthorized: check the name, and the login"),
        (404, "404 Not Found"),
        (429, "429 Too Many Requests: its rate limit"),
        ("hang up", "drops the connection"),
    ]:
        with registry.gate.watching(
            lambda it, fault=fault: (layer["digest"] in it.path and fault) or None
        ):
            assert cause in failure(aenv, reference)
    assert "404 Not Found (manifest unknown)" in failure(aenv, reference + "0")
    assert_pulls(aenv, reference, content)


def test_failures_that_pass_are_waited_out_and_a_download_goes_on_where_it_broke(
    aenv, registry, task
):
    reference, layer, content = task
    of_layer = itertools.chain(
        [429, "hang up", "break off", 503, "break off"], itertools.repeat(None)
    )
    of_others = itertools.chain([429, None, "break off"], itertools.repeat(None))
    fault = lambda it: next(of_layer if layer["digest"] in it.path else of_others)
    with registry.gate.watching(fault) as exchanges:
        assert_pulls(aenv, reference, content)
    assert blob_bytes([it for it in exchanges if layer["digest"] in it.path]) == layer["size"]


def test_an_image_that_cannot_be_used_is_refused_with_the_reason(server, aenv, registry, layout):
    def refusal(*layers, config=(), flags=()):
        image = layout.image(layout.busybox, *layers, config=config)
        return failure(aenv, registry.push(image, "unusable:1"), *flags)

    assert "is for linux/arm64" in refusal(config=["--architecture=arm64"])
    assert "is for linux/s390x" in failure(aenv, registry.put_index("unusable:all", {"s390x": "1"}))
    assert "truncated" in refusal(archive([file("a", "b" * 5000)])[:3000])
    assert "not a tar archive" in refusal(os.urandom(5000))
    assert '"/a"' in refusal([hard_link("a", "absent")])
    assert "needs a larger disk" in refusal(
        [file("zeros", bytes(250 * MIB))], flags=["--disk=256M"]
    )
    with server.configured("[images]\nmax_image_mib = 2"):
        assert "the limit is 2 MiB" in refusal([file("large", os.urandom(2 * MIB))])


def test_a_layer_cannot_pass_for_another_by_claiming_its_content(aenv, registry, layout, task):
    reference, _, content = task
    name = reference.partition("/")[2]
    registry.push(layout.image(layout.busybox, [file("own", "forged")]), name + "-forged")
    manifest = registry.manifest(name).json() | {"layers": registry.layers(name + "-forged")}
    path, kind = name.replace(":", "/manifests/") + "-forged", {"Content-Type": registries.MANIFEST}
    registry.api.put(f"/{path}", content=json.dumps(manifest), headers=kind).raise_for_status()
    assert "its content has the digest" in failure(aenv, reference + "-forged")
    assert_pulls(aenv, reference, content)


@pytest.mark.parametrize("serve", [registries.serve_with_password, registries.serve_with_tokens])
def test_a_login_comes_from_the_client_the_sdk_or_the_server(server, aenv, layout, tmp_path, serve):
    def save(path, login):
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"auths": {private.address: {"auth": login}}}))

    with serve(tmp_path) as private:
        credentials = f"--dest-creds={USER}:{PASSWORD}"
        references = [private.push(layout.busybox, f"{name}:1", credentials) for name in "abc"]
        assert "401" in failure(aenv, references[0])
        save(tmp_path / "docker/config.json", "d3Jvbmc6d3Jvbmc=")
        assert "401" in failure(aenv, references[0])
        save(tmp_path / "docker/config.json", LOGIN)
        aenv.run("pull", references[0])

        # The server cannot read this one by itself, so it must not count on the registry.
        aenv.run("push", references[0], f"{private.address}/native:1")
        [copied] = aenv.lines("start", "--cold", f"{private.address}/native:1")

        (tmp_path / "docker/config.json").unlink()
        assert "401" in aenv.json("pull", references[1], status=1)[0]["error"]
        Template.build(Template().from_image(references[1], USER, PASSWORD), "by-sdk")
        if serve is registries.serve_with_tokens:
            aenv.run("pull", private.push(layout.busybox, "public:1", credentials))

        save(tmp_path / "server/config.json", LOGIN)
        with server.configured(f'[images]\ndocker_config = "{tmp_path}/server/config.json"'):
            aenv.run("pull", references[2])
    aenv.run("pause", copied, "--filesystem-only")
    aenv.run("resume", copied)
    assert aenv.lines("exec", copied, "echo", "whole") == ["whole"]
    assert PASSWORD not in server.log.read_text()


def test_a_host_that_a_registry_redirects_to_cannot_ask_for_the_login(aenv, tmp_path):
    class Redirecting(Relay):
        """`localhost` is another host than `127.0.0.1`."""

        def ask_store(self, _):
            other, empty = f"http://localhost:{self.server.port}", ("Content-Length", "0")
            if self.headers["Host"].startswith("127."):
                return 307, [empty, ("Location", f"{other}/stored")], b""
            return 401, [empty, ("WWW-Authenticate", f'Bearer realm="{other}/token"')], b""

    with Gate(None, Redirecting) as gate:
        address = f"127.0.0.1:{gate.port}"
        (tmp_path / "docker").mkdir(exist_ok=True)
        logins = {"auths": {address: {"auth": LOGIN}}}
        (tmp_path / "docker/config.json").write_text(json.dumps(logins))
        assert "401" in failure(aenv, f"{address}/task:1")
        paths = {it.path.partition("?")[0] for it in gate.exchanges}
    assert "/stored" in paths and "/token" not in paths
