"""A real API server takes the manifests. With no kubelet, no pod runs."""

import json
import secrets
import shutil
import subprocess

import pytest

from harness import PATIENCE, host, wait_for
from harness.checkout import DEPLOY
from harness.etcd import Etcd


@pytest.fixture
def kubectl(clients, tmp_path):
    port, token, key = host.free_port(), secrets.token_hex(), tmp_path / "accounts.key"
    host.run("openssl", "genrsa", "-out", key)
    (tmp_path / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")

    def kubectl(*arguments):
        command = [clients / "kubectl/bin/kubectl", f"--server=https://127.0.0.1:{port}"]
        command += [f"--token={token}", "--insecure-skip-tls-verify", *arguments]
        options = {"capture_output": True, "text": True, "timeout": PATIENCE}
        return subprocess.run(command, env={"HOME": tmp_path}, check=False, **options)

    with Etcd(tmp_path) as etcd, (tmp_path / "log").open("w") as log:
        flags = {
            "etcd-servers": etcd.url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": tmp_path,
            "token-auth-file": tmp_path / "tokens.csv",
            "service-account-issuer": "test",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.96.0.0/16",
            "allow-privileged": "true",
        }
        program = clients / "kubernetes/bin/kube-apiserver"
        command = [program, *(f"--{name}={value}" for name, value in flags.items())]
        with subprocess.Popen(command, stdout=log, stderr=log) as server:

            def is_ready():
                assert server.poll() is None, (tmp_path / "log").read_text()
                return kubectl("get", "--raw=/readyz").returncode == 0

            try:
                wait_for("the API server", is_ready)
                yield kubectl
            finally:
                server.kill()


def test_the_manifests_are_accepted_and_a_wrong_one_is_not(kubectl, tmp_path):
    folder = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "manifests")
    (folder / "secrets.env").write_text((folder / "secrets.env.example").read_text())
    apply = ["apply", "--validate=strict", "--warnings-as-errors", "--kustomize", folder]
    applied = kubectl(*apply)
    assert applied.returncode == 0, applied.stderr

    found = kubectl("get", "--namespace=aenv", "--output=json", "deploy,ds,secret,configmap")
    items = json.loads(found.stdout)["items"]
    names = {it["kind"]: it["metadata"]["name"] for it in items if "spec" not in it}
    pods = [it["spec"]["template"]["spec"] for it in items if "spec" in it]
    assert {it["containers"][0]["name"] for it in pods} == {"gateway", "scheduler", "node"}
    for pod in pods:
        assert pod["containers"][0]["image"] == "registry.example.com/aenv:0.1.0"
        assert f'"{names["Secret"]}"' in json.dumps(pod["containers"])
        assert pod["volumes"][0]["configMap"]["name"] == names["ConfigMap"]

    node = folder / "node.yaml"
    node.write_text(node.read_text().replace("preStop", "preStopp"))
    assert "preStopp" in kubectl(*apply).stderr
