"""A home whose database is damaged, or that is lost altogether."""

import os
import socket
import sqlite3
import subprocess
from contextlib import chdir, closing

import pytest

from harness import PATIENCE, host, wait_for
from harness.cli import Aenv
from harness.guest import ask, connect, create, start_keeper
from harness.server import own_server

UNCOMMITTED = "[repository]\ncommit_delay_seconds = 3600"


def remembering(secret):
    sandbox = create()
    start_keeper(sandbox)
    ask(sandbox, f"(secret := {secret!r})")
    return sandbox


def run(server, verb, *flags, status):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = server.command(verb, *flags)
    done = subprocess.run(command, text=True, check=False, timeout=PATIENCE, **streams)
    assert done.returncode == status, done.stdout
    return done.stdout


def empty(path):
    for file in path.parent.glob("node.db*"):
        os.truncate(file, 0)


def damage_a_page(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (size,) = database.execute("PRAGMA page_size").fetchone()
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'sandboxes'"
        (page,) = database.execute(query).fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)


@pytest.mark.parametrize("harm", [empty, damage_a_page])
def test_a_damaged_database_deletes_nothing_and_its_way_out_works(tmp_path, options, harm):
    with own_server(tmp_path, options, UNCOMMITTED) as server:
        paused, running = remembering("paused"), remembering("running")
        paused.pause()
        wait_for("its slot to go", lambda: len(list((server.home / "slots").iterdir())) == 1)
        server.end()
        stored, vmms = server.files("store"), server.vmms()
        harm(server.home / "node.db")

        doctor = run(server, "doctor", f"--engine={server.engine}", status=1)
        for message in [server.refusal_to_start(), run(server, "stop", status=1), doctor]:
            assert f"{server.home}/node.db is damaged" in message
            assert "aenv-server repair" in message
        assert (server.files("store"), server.vmms()) == (stored, vmms)

        assert "in the new database: 2" in run(server, "repair", status=0)
        assert "nothing was changed" in run(server, "repair", status=0)
        server.start()
        assert ask(running, "secret") == "running"
        assert ask(connect(paused), "secret") == "paused"
        server.delete_all()


def test_a_node_adopts_from_itself_what_a_repair_could_not_recover(tmp_path, options):
    with own_server(tmp_path, options, "[repository]\ncommit_delay_seconds = 0") as server:
        sandbox, node = remembering("committed"), server.api.get("/node").json()["nodeID"]
        sandbox.pause()
        wait_for("its commit", lambda: server.detail(sandbox)["snapshotStage"] == "committed")
        aenv = Aenv(server, tmp_path)
        assert "has no sandbox" in aenv.complaint("nodes", "adopt", node)
        server.end()
        damage_a_page(server.home / "node.db")
        (server.home / "records" / sandbox.sandbox_id).write_text("torn")

        said = run(server, "repair", status=0)
        assert "in the new database: 0" in said and f"if they run: {sandbox.sandbox_id}." in said
        server.start()
        server.collect()
        assert aenv.lines("nodes", "adopt", node) == [sandbox.sandbox_id]
        assert ask(connect(sandbox), "secret") == "committed"
        server.delete_all()


def test_another_home_adopts_what_a_lost_one_committed(tmp_path, options):
    settings = f'[repository]\npath = "{tmp_path}/repository"\ncommit_delay_seconds = 0'
    with own_server(tmp_path / "lost", options, settings) as lost:
        sandbox, node = remembering("committed"), lost.api.get("/node").json()["nodeID"]
        sandbox.pause()
        wait_for("its commit", lambda: lost.detail(sandbox)["snapshotStage"] == "committed")

    with own_server(tmp_path / "new", options, settings) as server:
        aenv = Aenv(server, tmp_path)
        assert f"it has some of {node}" in aenv.complaint("nodes", "adopt", "mistyped")
        assert aenv.lines("nodes", "adopt", node) == [sandbox.sandbox_id]
        assert ask(connect(sandbox), "secret") == "committed"
        server.delete_all()
        wait_for("its withdrawal", lambda: not host.file_sizes(tmp_path / "repository/sandboxes"))


def test_the_log_of_the_storage_process_is_bounded(tmp_path, options):
    with own_server(tmp_path, options) as server:
        log = server.home / "storage.log"
        with log.open("ab") as file:
            file.write(b"an old line\n" * 1_000_000)
        with socket.socket(socket.AF_UNIX) as client, chdir(server.home / "run"):
            client.connect("storaged.sock")
            client.sendall(b"a request that it logs as bad\n")
            assert client.recv(1)
        assert log.stat().st_size < 1_000_000
        assert log.with_name("storage.log.1").read_bytes().startswith(b"an old line")
