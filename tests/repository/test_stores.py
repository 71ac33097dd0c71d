"""Stores that differ from S3, and the ways to them."""

import hashlib
import re
from email.utils import formatdate
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from harness.gate import Gate, Relay
from harness.guest import create, sh, snapshot
from harness.proxy import forward_proxy
from harness.server import own_server
from harness.stores import CREDENTIALS

REGION = "oss-cn-hangzhou.aliyuncs.com"


def answer(status, body=b"", **headers):
    return status, [*headers.items(), ("Content-Length", str(len(body)))], body


def error(status, code):
    return answer(status, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode())


class Oss(Relay):
    """A stand-in for Alibaba's OSS, by its documentation of where it differs from S3."""

    def ask_store(self, body):
        if self.headers["Host"] != f"snapshots.{REGION}":
            return error(403, "SecondLevelDomainForbidden")
        url, objects = urlsplit(self.path), self.server.objects
        key, query = unquote(url.path[1:]), parse_qs(url.query, keep_blank_values=True)
        if "list-type" in query:
            return self.listing(query.get("prefix", [""])[0])
        if self.command in ["PUT", "POST"]:
            return self.write(key, query, body)
        if self.command == "DELETE":
            objects.pop(key, None)
            return answer(204)
        return self.read(objects[key]) if key in objects else error(404, "NoSuchKey")

    def write(self, key, query, body):
        objects, parts = self.server.objects, self.server.parts
        if "If-None-Match" in self.headers:
            return error(400, "NotImplemented")
        if key in objects and self.headers["x-oss-forbid-overwrite"] == "true":
            return error(409, "FileAlreadyExists")
        if "uploads" in query:
            parts[key] = {}
            return answer(200, b"<Result><UploadId>1</UploadId></Result>")
        if "partNumber" in query:
            parts[key][int(query["partNumber"][0])] = body
        elif "uploadId" in query:
            objects[key] = b"".join(part for _, part in sorted(parts.pop(key).items()))
            return answer(200, b"<Result><ETag>whole</ETag></Result>")
        else:
            objects[key] = body
        return answer(200, ETag=hashlib.sha256(body).hexdigest())

    def read(self, data):
        headers = {"ETag": "any", "Last-Modified": formatdate(usegmt=True)}
        if self.command == "HEAD":
            return 200, [*headers.items(), ("Content-Length", str(len(data)))], b""
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            first, last = int(wanted[1]), min(int(wanted[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            return answer(206, data[first : last + 1], **headers)
        return answer(200, data, **headers)

    def listing(self, prefix):
        entries = (
            f"<Contents><Key>{key}</Key><Size>{len(data)}</Size>"
            "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
            for key, data in sorted(self.server.objects.items())
            if key.startswith(prefix)
        )
        return answer(200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode())


def assert_keeps_a_snapshot():
    source = create()
    source.files.write("note", "kept")
    snapshot(source, "saved")
    source.kill()
    assert sh(create("saved"), "cat note") == "kept"


def test_oss_works_by_its_own_rules(tmp_path, options):
    settings = f"""
        [repository]
        backend = "oss"
        endpoint = "http://{REGION}"
        bucket = "snapshots"
        region = "cn-hangzhou"
    """
    with Gate(None, Oss) as oss:
        oss.objects, oss.parts = {}, {}
        with forward_proxy(dict.fromkeys([REGION, f"snapshots.{REGION}"], oss.port)) as proxy:
            variables = CREDENTIALS | {"HTTP_PROXY": proxy.url}
            with own_server(tmp_path, options, settings, **variables):
                assert_keeps_a_snapshot()
        assert "names/saved/default.json" in oss.objects


@pytest.mark.parametrize("running_cluster", ["oss"], indirect=True, scope="session")
class TestSeaweedfs:
    def test_a_store_that_overwrites_what_it_was_to_create_is_refused(
        self, cluster, tmp_path, options
    ):
        class Careless(Relay):
            def ask_store(self, body):
                status, headers, content = super().ask_store(body)
                return answer(200, ETag="any") if status == 412 else (status, headers, content)

        store = cluster.store
        with Gate(store.gate.store_port, Careless) as careless:
            settings = store.settings.replace(str(store.gate.port), str(careless.port))
            with own_server(tmp_path, options, f"[repository]\n{settings}", start=False) as server:
                assert "must obey `If-None-Match`" in server.refusal_to_start()

    def test_the_endpoint_in_the_settings_is_used_and_the_proxy_too(
        self, cluster, tmp_path, options
    ):
        store = cluster.store
        settings = store.settings.replace(f"127.0.0.1:{store.gate.port}", "store.test")
        with forward_proxy({"store.test": store.gate.port}) as proxy:
            variables = {"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:1", "http_proxy": proxy.url}
            with own_server(tmp_path, options, f"[repository]\n{settings}", **variables) as server:
                assert_keeps_a_snapshot()
                server.delete_all()
            assert {urlsplit(it.path).hostname for it in proxy.exchanges} == {"store.test"}
