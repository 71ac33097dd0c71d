"""Any etcd that `etcdctl` can use will do."""

import json
import os
import subprocess
from pathlib import Path

from harness import wait_for
from harness.cluster import Part
from harness.etcd import Etcd
from harness.guest import create, sh
from harness.server import own_server

PASSWORD = "p: w@rd"


class WithoutGateway(Etcd):
    """Started from a file, with its JSON gateway off."""

    def spawn(self):
        urls = {f"{it}-client-urls": self.url for it in ["listen", "advertise"]}
        urls |= {f"{it}-peer-urls": self.peer_url for it in ["listen", "initial-advertise"]}
        rest = {"data-dir": self.data.name, "initial-cluster": f"default={self.peer_url}"}
        (path := self.log.with_name("etcd.json")).write_text(
            json.dumps(urls | rest | {"enable-grpc-gateway": False})
        )
        with self.log.open("a") as log:
            command = [os.environ["AENV_ETCD_PROGRAM"], f"--config-file={path}"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def control(self, *arguments):
        program = Path(os.environ["AENV_ETCD_PROGRAM"]).with_name("etcdctl")
        command = [program, f"--endpoints={self.url}", *arguments]
        return subprocess.run(command, check=False, capture_output=True).returncode == 0

    def is_up(self):
        assert self.process.poll() is None, self.log.read_text()
        return self.control(f"--user=root:{PASSWORD}", "get", "any")


def test_one_with_a_password_and_no_json_gateway(tmp_path, options, request):
    with WithoutGateway(tmp_path) as etcd:
        assert etcd.control("user", "add", "root", f"--new-user-password={PASSWORD}")
        assert etcd.control("auth", "enable")
        password = tmp_path / "password"
        settings = f"""
            [cluster]
            etcd = ["{etcd.url}"]
            etcd_user = "root"
            etcd_password_file = "{password}"
            lease_seconds = 60
        """
        with own_server(tmp_path / "node", options, settings, start=False) as node:
            password.write_text("wrong")
            node.spawn()
            wait_for("the cause", lambda: "invalid user ID or password" in node.log.read_text())
            node.end()

            password.write_text(f"\ufeff{PASSWORD}\r\n")
            node.start()
            gateway = Part("gateway", tmp_path, node.key, settings)
            request.addfinalizer(gateway.kill)
            gateway.start()
            wait_for("them to meet", lambda: gateway.metrics()["aenv_gateway_nodes"])
            sandbox = create(**gateway.sdk_options)

            # This makes it forget the tokens that it has given out.
            with etcd.killed():
                pass
            path = f"/sandboxes/{sandbox.sandbox_id}/fork"
            wait_for("a fork", lambda: gateway.api.post(path).is_success)
            assert sh(sandbox, "echo still here") == "still here"
            gateway.delete_all()
            assert PASSWORD not in node.log.read_text() + gateway.log.read_text()
