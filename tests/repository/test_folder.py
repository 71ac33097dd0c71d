"""What only a repository in a folder shows: a share that goes away, and very many names."""

import json
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import host, wait_for
from harness.guest import create, sh, snapshot
from harness.server import assert_refused, own_server
from harness.volumes import create_with, mounts_in, new_volume


@contextmanager
def unmounted(share, mounted):
    host.run("umount", "--lazy", mounted)
    try:
        yield
    finally:
        host.run("mount", "--bind", share, mounted)


@pytest.fixture
def share(tmp_path):
    """A folder, and where it is mounted."""
    share, mounted = tmp_path / "share", tmp_path / "mounted"
    for folder in [share, mounted]:
        folder.mkdir()
    host.run("mount", "--bind", share, mounted)
    return share, mounted


def test_a_writer_keeps_its_writes_through_an_outage_even_if_its_vm_dies(tmp_path, options, share):
    with own_server(tmp_path / "node", options, f'[repository]\npath = "{share[1]}"') as server:
        volume = new_volume(server, "data")
        writer = create_with(server, ("data", "/data"))
        sh(writer, "echo kept >/data/file; sync")
        with unmounted(*share):
            killed = server.api.delete(f"/sandboxes/{writer.sandbox_id}")
            assert_refused(killed, 503, "mount it again")
            host.kill(server.vmms())
            wait_for("a try", lambda: "a lost sandbox's volumes" in server.log.read_text())
        assert mounts_in(server.ending(writer)) == {"/data": "unflushed"}
        assert volume.read_file("/file") == "kept\n"


def test_an_unmounted_share_is_an_outage_and_gets_no_write(tmp_path, options, share):
    share, mounted = share
    settings = f'[repository]\npath = "{mounted}"\ncommit_delay_seconds = 0'
    with own_server(tmp_path / "node", options, settings) as server:
        running, paused = create(), create()
        snapshot(running, "kept")
        paused.pause()
        wait_for("its commit", lambda: server.detail(paused)["snapshotStage"] == "committed")

        with unmounted(share, mounted):
            assert server.api.get("/health").status_code == 503
            path = f"/sandboxes/{running.sandbox_id}/snapshots"
            for answer in [
                server.api.get("/snapshots"),
                server.api.get("/templates"),
                server.api.post("/sandboxes", json={"templateID": "unknown"}),
                server.api.post(path, json={"name": "new"}),
            ]:
                assert_refused(answer, 503, "mount it again")
            assert paused.kill()
            assert not list(mounted.iterdir())
        assert server.answers()
        wait_for("the deletion to be finished", lambda: not host.file_sizes(share / "sandboxes"))

        # A server that starts before the share is mounted makes no new repository there.
        running.kill()
        server.end()
        with unmounted(share, mounted):
            assert "mount it again" in server.refusal_to_start()
            assert not list(mounted.iterdir())
        server.start()
        assert sh(create("kept"), "echo whole") == "whole"
        server.delete_all()
    host.run("umount", "--lazy", mounted)


def test_a_page_of_snapshots_reads_no_more_than_it_returns(tmp_path, options):
    def bytes_read():
        counters = Path(f"/proc/{server.worker()}/io").read_text().split()
        return int(counters[counters.index("rchar:") + 1])

    with own_server(tmp_path, options) as server:
        snapshot(create(), "model")
        names = server.home / "repository/names"
        text = (names / "model/default.json").read_text()
        identity = json.loads(text)["manifest"]["id"]
        for number in range(5000):
            (names / f"copy-{number}").mkdir()
            copy = text.replace("model", f"copy-{number}").replace(identity, str(uuid.uuid4()))
            (names / f"copy-{number}/default.json").write_text(copy)

        seen, query = [], {"limit": 100}
        server.end()
        server.start()
        before = bytes_read()
        while True:
            page = server.api.get("/snapshots", params=query).raise_for_status()
            seen += [it["snapshotID"] for it in page.json()]
            assert bytes_read() - before < 3 * 5000 * len(text), "it reads every name for each page"
            if "x-next-token" not in page.headers:
                break
            query["nextToken"] = page.headers["x-next-token"]
        assert len(seen) == len(set(seen)) == 5001
