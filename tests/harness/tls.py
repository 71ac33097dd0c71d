"""A server under a wildcard domain, with a certificate from an authority of the test's own."""

import socketserver
import ssl
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import host
from harness.world import Resolver

NAME = "aenv.test"
RESOLVER = "127.0.0.2"


class ToLoopback(Resolver):
    def address_for(self, question):
        return "127.0.0.1"


@dataclass
class Tls:
    folder: Path
    port: int
    key: str

    @property
    def domain(self):
        return f"{NAME}:{self.port}"

    @property
    def variables(self):
        trust = dict.fromkeys(["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"], str(self.folder / "ca.pem"))
        return {"E2B_API_KEY": self.key, "E2B_DOMAIN": self.domain, **trust}

    def context(self):
        return ssl.create_default_context(cafile=self.folder / "ca.pem")


def make_certificates(folder, names=f"DNS:*.{NAME}"):
    """Writes ca.pem, server.pem, and server-only.pem, which no client may use. Each has a .key."""

    def issue(name, *more):
        new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.pem"]
        host.run("openssl", "req", "-x509", *new_key, *files, "-subj", f"/CN={name}", *more)

    issue("ca", "-addext", "keyUsage=keyCertSign")
    leaf = ["-CA", folder / "ca.pem", "-CAkey", folder / "ca.key"]
    leaf += ["-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"]
    issue("server", *leaf)
    issue("server-only", *leaf, "-addext", "extendedKeyUsage=serverAuth")


@contextmanager
def serve_tls(server, folder):
    make_certificates(folder)
    tls = Tls(folder, host.free_port(), server.key)
    settings = f"""
        [tls]
        listen = "127.0.0.1:{tls.port}"
        certificate = "{folder}/server.pem"
        key = "{folder}/server.key"
    """
    with ExitStack() as stack:
        resolver = stack.enter_context(socketserver.UDPServer((RESOLVER, 53), ToLoopback))
        threading.Thread(target=resolver.serve_forever).start()
        stack.callback(resolver.shutdown)
        # These mounts are in the tests' own namespace.
        for name, text in [
            ("resolv.conf", f"nameserver {RESOLVER}"),
            ("nsswitch.conf", "hosts: files dns"),
        ]:
            (folder / name).write_text(text + "\n")
            host.run("mount", "--bind", folder / name, f"/etc/{name}")
            stack.callback(host.run, "umount", f"/etc/{name}")
        stack.enter_context(server.configured(settings, top=f'domain = "{tls.domain}"'))
        yield tls
