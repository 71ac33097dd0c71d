"""E2B's own command line, `@e2b/cli`."""

import json
import os
import pty
import subprocess
import termios
from contextlib import contextmanager

import pytest
from e2b import Sandbox

from harness import PATIENCE, wait_for
from harness.guest import create


class Cli:
    def __init__(self, program, variables):
        self.program, self.variables = program, variables

    def run(self, *words, stdin=""):
        command, options = [*self.program, *words], {"capture_output": True, "text": True}
        return subprocess.run(
            command, check=False, input=stdin, env=self.variables, timeout=PATIENCE, **options
        )

    def __call__(self, *words, **options):
        """What a `sandbox` command that must succeed prints."""
        result = self.run("sandbox", *words, **options)
        assert result.returncode == 0, result.stderr[-2000:]
        return result.stdout.strip()

    def json(self, *words):
        return json.loads(self(*words, "--format=json"))

    def json_lines(self, *words):
        return [json.loads(line) for line in self(*words, "--format=json").splitlines()]

    @contextmanager
    def in_terminal(self, *words):
        """Runs a `sandbox` command in a terminal of 30 by 100, which this gives."""
        ours, its = pty.openpty()
        termios.tcsetwinsize(its, (30, 100))
        command, streams = [*self.program, "sandbox", *words], ["stdin", "stdout", "stderr"]
        process = subprocess.Popen(command, env=self.variables, **dict.fromkeys(streams, its))
        os.close(its)
        with open(ours, "r+b", buffering=0) as terminal:
            try:
                yield terminal
                assert process.wait(PATIENCE) == 0
            finally:
                process.kill()
                process.wait()


def read_until(terminal, wanted):
    shown = b""
    while wanted not in shown:
        try:
            shown += terminal.read(4096)
        except OSError:
            pytest.fail(f"it ended without showing {wanted}: {shown[-2000:]}")
    return shown


@pytest.fixture
def e2b(node, clients, server, bare_environment):
    return Cli([node, clients / "node_modules/.bin/e2b"], bare_environment | server.sdk_variables)


def test_a_sandbox_is_created_inspected_paused_resumed_and_killed(e2b, server):
    name = e2b("create", "--detach", "--timeout=3600")
    assert [found["sandboxId"] for found in e2b.json("list")] == [name]
    info = e2b.json("info", name)
    assert (info["sandboxId"], info["state"], info["memoryMB"]) == (name, "running", 512)
    wait_for("a sample", lambda: Sandbox.get_metrics(name))
    assert e2b.json_lines("metrics", name)[0]["memUsed"] > 0

    assert "has been paused" in e2b("pause", name)
    assert name in e2b("list", "--state=paused")
    assert "has been resumed" in e2b("resume", name)
    assert Sandbox.get_info(name).state == "running"
    logs = e2b.json_lines("logs", name)
    assert any("paused" in json.dumps(entry) for entry in logs), logs

    assert "has been killed" in e2b("kill", name)
    gone = e2b.run("sandbox", "info", name)
    assert (gone.returncode, name in gone.stderr) == (1, True)


def test_exec_passes_on_input_output_and_status_and_connect_is_a_terminal(e2b):
    name = create().sandbox_id
    options = ["--user=root", "--cwd=/tmp", "--env=WORD=a b"]
    script = 'tr a-z A-Z; echo "$USER $PWD $WORD" >&2; exit 4'
    result = e2b.run("sandbox", "exec", *options, name, script, stdin="piped\n")
    assert (result.returncode, result.stdout) == (4, "PIPED\n")
    assert result.stderr.startswith("root /tmp a b\n")

    with e2b.in_terminal("connect", name) as terminal:
        read_until(terminal, b"$ ")
        terminal.write(b"stty size; exit\r")
        assert b"30 100" in read_until(terminal, b"Closing")


def test_a_snapshot_is_made_listed_opened_in_a_terminal_and_deleted(e2b, server):
    source = create()
    source.files.write("note", "from the snapshot")
    assert "saved:v1" in e2b("snapshot", "create", source.sandbox_id, "--name=saved:v1")
    source.kill()
    assert [found["snapshotId"] for found in e2b.json("snapshot", "list")] == ["saved:v1"]

    with e2b.in_terminal("create", "saved:v1", "--lifecycle.ontimeout=kill") as terminal:
        read_until(terminal, b"$ ")
        terminal.write(b"cat note; exit\r")
        assert b"from the snapshot" in read_until(terminal, b"Closing")
    wait_for("the session's sandbox to end", lambda: not Sandbox.list().next_items())

    assert "has been deleted" in e2b("snapshot", "delete", "saved:v1")
    assert Sandbox.list_snapshots().next_items() == []
