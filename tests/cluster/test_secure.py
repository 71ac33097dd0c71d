"""A cluster that speaks only TLS within, on an etcd of three members that wants certificates."""

from helpers import listed

from harness import host, wait_for
from harness.cluster import Node, Part
from harness.etcd import Etcd
from harness.guest import create, sh
from harness.service import new_key
from harness.tls import make_certificates


def test_it_works_over_tls_and_goes_on_when_any_one_member_of_etcd_dies(
    pytestconfig, tmp_path_factory, tmp_path, request
):
    make_certificates(tmp_path, "IP:127.0.0.1")
    ca, certificate, secret = (tmp_path / it for it in ["ca.pem", "server.pem", "server.key"])
    members = [Etcd(tmp_path_factory.mktemp("etcd")) for _ in range(3)]
    everyone = ",".join(f"{it.port}={it.peer_url}" for it in members)
    for member in members:
        member.url = member.url.replace("http", "https")
        member.flags = [f"--name={member.port}", f"--initial-cluster={everyone}"]
        # With such a certificate of its own, etcd's JSON gateway cannot reach etcd.
        own = tmp_path / "server-only"
        member.flags += [f"--cert-file={own}.pem", f"--key-file={own}.key"]
        member.flags += ["--client-cert-auth", f"--trusted-ca-file={ca}"]
        member.spawn()
        request.addfinalizer(member.__exit__)

    def settings():
        return f"""
            [tls]
            listen = "127.0.0.1:{host.free_port()}"
            certificate = "{certificate}"
            key = "{secret}"
            [cluster]
            etcd = {[it.url for it in members]}
            ca = "{ca}"
            etcd_certificate = "{certificate}"
            etcd_key = "{secret}"
            lease_seconds = 60
        """

    key, options, new = new_key(), pytestconfig.option, tmp_path_factory.mktemp
    node = Node(new("node"), options.engine, options.disk_export, settings(), key=key)
    scheduler, gateway = (Part(it, new(it), key, settings()) for it in ["scheduler", "gateway"])
    for part, end in [(node, node.stop), (scheduler, scheduler.kill), (gateway, gateway.kill)]:
        request.addfinalizer(end)
        part.start()
    assert gateway.api.get("/nodes").json()[0]["url"].startswith("https://")
    wait_for("a report", lambda: scheduler.metrics()["aenv_scheduler_nodes"])
    sandbox = create(**gateway.sdk_options)
    assert scheduler.metrics()["aenv_scheduler_placements_total"] == 1

    def fork():
        return gateway.api.post(f"/sandboxes/{sandbox.sandbox_id}/fork").is_success

    for member in members:
        member.kill()
        wait_for("a fork, once there is a leader", fork)
        assert sh(sandbox, "echo still here") == "still here"
        member.spawn()
    assert len(listed(gateway)) == 4
    gateway.delete_all()
