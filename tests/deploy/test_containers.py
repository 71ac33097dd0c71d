"""The image by itself, and the Compose cluster of it, both on podman."""

import json
import os
import resource
import signal
import subprocess

import pytest

from harness import PATIENCE, host, wait_for
from harness.checkout import DEPLOY
from harness.endpoint import Endpoint
from harness.guest import ask, connect
from harness.service import new_key

IMAGE, BASE, STORES = (f"localhost/aenv-test{it}" for it in ["", "-base", "-stores"])


@pytest.fixture(autouse=True)
def podman_settings(tmp_path, monkeypatch):
    """crun refuses hybrid cgroups, and podman's default limits may be above the host's."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    (tmp_path / "containers.conf").write_text(f"""
        [containers]
        default_ulimits = ["nofile={files}:{files}", "nproc=8192:8192"]
        [engine]
        runtime = "runc"
        cgroup_manager = "cgroupfs"
        [network]
        network_backend = "netavark"
    """)
    monkeypatch.setenv("CONTAINERS_CONF", str(tmp_path / "containers.conf"))


def podman(*arguments):
    return host.run("podman", *arguments).strip()


def test_the_image_forks_and_its_sandboxes_outlast_the_server_and_the_container(tmp_path):
    key, home = new_key(), tmp_path / "home"
    server, started = Endpoint(8000, key), []
    home.mkdir()

    def start():
        flags = ["--privileged", "--network=host", f"--volume={home}:/var/lib/aenv"]
        variables = [f"--env=AENV_API_KEY={key}", "--env=AENV_ENGINE=qemu"]
        started.append(name := podman("run", "-d", *variables, *flags, IMAGE))
        server.await_health(lambda: podman("inspect", "-f{{.State.Running}}", name) == "true")
        return name

    try:
        container = start()
        sandbox = server.fork_with_a_secret()

        (pid,) = (it for it, (words, _) in host.processes().items() if is_its_server(it, words))
        os.kill(pid, signal.SIGKILL)
        wait_for("it to end", lambda: pid not in host.processes())
        server.await_health()
        assert ask(sandbox, "secret") == "inherited"

        podman("stop", f"--time={PATIENCE}", container)
        assert podman("inspect", "-f{{.State.ExitCode}}", container) == "0"
        start()
        assert ask(connect(sandbox, **server.sdk_options), "secret") == "inherited"
    finally:
        for container in started:
            podman("logs", container)
            podman("rm", "--force", f"--time={PATIENCE}", container)
        host.run("rm", "-r", home)


def is_its_server(pid, words):
    """No other test's is in this network namespace."""
    here = os.readlink("/proc/self/ns/net")
    return words[:2] == ["aenv-server", "serve"] and os.readlink(f"/proc/{pid}/ns/net") == here


@pytest.fixture
def stores():
    """An image with the tests' own etcd and SeaweedFS, in place of the two from a registry."""
    draft = host.run("buildah", "from", "--pull-never", BASE).strip()
    for variable in ["AENV_ETCD_PROGRAM", "AENV_WEED"]:
        host.run("buildah", "copy", draft, os.environ[variable], "/usr/local/bin/")
    host.run("buildah", "commit", "--quiet", "--rm", draft, STORES)
    yield {"ETCD_IMAGE": STORES, "S3_IMAGE": STORES}
    podman("rmi", STORES)


def test_the_compose_cluster_forks_and_moves_a_sandbox_off_a_node(clients, stores, tmp_path):
    key, socket = new_key(), f"unix://{tmp_path}/podman.sock"
    variables = os.environ | stores | {"AENV_IMAGE": IMAGE, "AENV_API_KEY": key}
    variables["AENV_ENGINE"] = "qemu"
    variables |= {"DOCKER_HOST": socket, "COMPOSE_PROJECT_NAME": f"aenv-test-{os.getpid()}"}

    def compose(*arguments):
        command = [clients / "compose/bin/docker-compose", "-f", DEPLOY / "compose/compose.yaml"]
        return subprocess.check_output([*command, *arguments], env=variables, timeout=PATIENCE)

    services = json.loads(compose("config", "--format=json"))["services"]
    assert set(services) == {"gateway", "scheduler", "node-1", "node-2", "etcd", "s3", "bucket"}

    with subprocess.Popen(["podman", "system", "service", "--time=0", socket]) as engine:
        try:
            wait_for("podman", (tmp_path / "podman.sock").exists)
            compose("up", "--detach")
            (gateway := Endpoint(8080, key)).await_health()

            def states():
                return [it["state"] for it in gateway.api.get("/nodes").json()]

            wait_for("both nodes", lambda: states() == ["ready"] * 2)
            sandbox = gateway.fork_with_a_secret()
            node = gateway.api.get(f"/sandboxes/{sandbox.sandbox_id}").json()["clientID"]
            assert gateway.api.post(f"/nodes/{node}/drain").json()["moved"] == [sandbox.sandbox_id]
            assert ask(sandbox, "secret") == "inherited"
        finally:
            try:
                print(compose("logs", "--tail=30").decode())
                compose("down", "--volumes")
            finally:
                engine.terminate()
