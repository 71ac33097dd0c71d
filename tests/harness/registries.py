"""Debian's `docker-registry` on loopback, behind a proxy that counts and can fail its requests."""

import base64
import hashlib
import json
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx

from harness import host, wait_for
from harness.gate import Gate
from harness.unpooled import client

USER, PASSWORD = "ann", "p: w@rd"
LOGIN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
HTPASSWD = f"{USER}:$2y$04$76Y2gvQhq/68Scp6beBezepqSOefVomvljGDbiqyNEAZGnY7GzBs2"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"


def skopeo(*arguments):
    return host.run("skopeo", "--insecure-policy", *arguments)


def copy(source, target, *options):
    trust = ["--src-tls-verify=false", "--dest-tls-verify=false"]
    skopeo("copy", "--quiet", *trust, *options, source, target)


class Registry:
    """`address` leads through the proxy, and `direct` past it."""

    def __init__(self, folder, port, gate):
        self.folder, self.gate = folder, gate
        self.address, self.direct = f"127.0.0.1:{gate.port}", f"127.0.0.1:{port}"
        self.api = client(f"http://{self.direct}/v2")

    def push(self, image, name, *options):
        """Gives the image's reference."""
        copy(f"oci:{image}", f"docker://{self.direct}/{name}", *options)
        return f"{self.address}/{name}"

    def manifest(self, name):
        repository, tag = name.split(":")
        path = f"/{repository}/manifests/{tag}"
        return self.api.get(path, headers={"Accept": MANIFEST}).raise_for_status()

    def layers(self, name):
        return self.manifest(name).json()["layers"]

    def variables(self, name):
        digest = self.manifest(name).json()["config"]["digest"]
        return self.api.get(f"/{name.split(':')[0]}/blobs/{digest}").json()["config"]["Env"]

    def put_index(self, name, tags_by_architecture):
        repository, tag = name.split(":")
        entries = []
        for architecture, inner in tags_by_architecture.items():
            content = self.manifest(f"{repository}:{inner}").content
            digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
            platform = {"os": "linux", "architecture": architecture}
            entry = {"mediaType": MANIFEST, "digest": digest, "size": len(content)}
            entries.append(entry | {"platform": platform})
        index = {"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}
        headers = {"Content-Type": INDEX}
        path = f"/{repository}/manifests/{tag}"
        self.api.put(path, content=json.dumps(index), headers=headers).raise_for_status()
        return f"{self.address}/{name}"

    @contextmanager
    def damaged(self, layer, change):
        """Has the registry itself hold other bytes for a while."""
        digits = layer["digest"].removeprefix("sha256:")
        path = self.folder / f"data/docker/registry/v2/blobs/sha256/{digits[:2]}/{digits}/data"
        right = path.read_bytes()
        path.write_bytes(change(right))
        try:
            yield
        finally:
            path.write_bytes(right)


def blob_bytes(exchanges):
    return sum(it.size for it in exchanges if it.method == "GET" and "/blobs/" in it.path)


@contextmanager
def serve(folder, auth=None):
    port = host.free_port()
    config = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": f"127.0.0.1:{port}", "secret": "test"},
    }
    (folder / "config.yml").write_text(json.dumps(config | ({"auth": auth} if auth else {})))
    command = ["docker-registry", "serve", folder / "config.yml"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process, Gate(port) as gate:
        try:
            registry = Registry(folder, port, gate)
            wait_for("the registry", lambda: process.poll() is not None or answers(registry))
            assert process.poll() is None
            yield registry
        finally:
            process.terminate()


def answers(registry):
    try:
        return registry.api.get("/")
    except httpx.TransportError:
        return None


def serve_with_password(folder):
    (folder / "htpasswd").write_text(HTPASSWD)
    return serve(folder, {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}})


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


class Issuer(BaseHTTPRequestHandler):
    """Gives the user any scope, and strangers the right to pull `public`."""

    def do_GET(self):
        login = self.headers.get("Authorization", "").removeprefix("Basic ")
        if login not in ("", LOGIN):
            return self.send_error(401)
        scopes = [it.split(":") for it in parse_qs(urlsplit(self.path).query).get("scope", [])]
        access = [
            {"type": kind, "name": name, "actions": actions.split(",") if login else ["pull"]}
            for kind, name, actions in scopes
            if login or name == "public"
        ]
        folder = self.server.folder
        certificate = "".join((folder / "issuer.pem").read_text().splitlines()[1:-1])
        head = {"typ": "JWT", "alg": "RS256", "x5c": [certificate]}
        claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 3600, "access": access}
        signed = b".".join(encoded(json.dumps(part).encode()) for part in [head, claims])
        sign = ["openssl", "dgst", "-sha256", "-sign", folder / "issuer.key"]
        token = signed + b"." + encoded(subprocess.check_output(sign, input=signed))
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"token": token.decode()}).encode())


@contextmanager
def serve_with_tokens(folder):
    files = ["-keyout", folder / "issuer.key", "-out", folder / "issuer.pem"]
    host.run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", *files, "-subj", "/CN=a")
    with ExitStack() as stack:
        issuer = stack.enter_context(HTTPServer(("127.0.0.1", 0), Issuer))
        issuer.folder = folder
        threading.Thread(target=issuer.serve_forever).start()
        stack.callback(issuer.shutdown)
        realm = f"http://127.0.0.1:{issuer.server_port}/token"
        token = {"realm": realm, "service": "test", "issuer": "test"}
        token["rootcertbundle"] = str(folder / "issuer.pem")
        yield stack.enter_context(serve(folder, {"token": token}))
