"""Two nodes that share a repository over NFS, each through a mount with a cache of its own."""

from contextlib import ExitStack
from pathlib import Path

from system import ROOT, on_system, systemctl

from harness import host
from harness.guest import create, snapshot
from harness.server import own_server

# With the longest caching that NFS has by default, from the start.
OPTIONS = "vers=4.2,addr=127.0.0.1,clientaddr=127.0.0.1,nosharecache,actimeo=60"


def test_a_snapshot_that_one_node_has_made_is_found_by_the_next_at_once(service, options, tmp_path):
    (ROOT / "etc/exports").write_text(
        "/scratch 127.0.0.1(rw,fsid=0,no_root_squash,no_subtree_check)\n"
    )
    systemctl("start", "nfs-server")
    # The nodes run Debian 12's nft, which cannot read the tables that the service's has made.
    systemctl("stop", "aenv-sandboxes")
    with ExitStack() as stack:
        stack.callback(on_system, "systemctl", "stop", "nfs-server")

        def node(name):
            (share := Path(tmp_path, f"{name}-share")).mkdir()
            host.run("mount", "--internal-only", "-t", "nfs", "-o", OPTIONS, "127.0.0.1:/", share)
            stack.callback(host.run, "umount", "--lazy", share)
            settings = f'[repository]\npath = "{share}/repository"'
            return stack.enter_context(own_server(tmp_path / name, options, settings))

        maker, user = node("maker"), node("user")
        source = create(**maker.sdk_options)
        for name in ["task:v1", "task:v2"]:
            assert user.api.post("/sandboxes", json={"templateID": name}).status_code == 404
            snapshot(source, name)
            assert user.api.post("/sandboxes", json={"templateID": name}).status_code == 201
        for server in [maker, user]:
            server.delete_all()
