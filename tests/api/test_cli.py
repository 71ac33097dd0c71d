"""The `aenv` command, run as a user runs it."""

import json
import os
import random
import signal
import stat
import subprocess
from datetime import datetime, timedelta
from subprocess import PIPE

import pytest

from harness import MIB, PATIENCE

AWKWARD = "a b'\"$HOME *\n%41+&=é"


class Aenv:
    def __init__(self, server, config):
        self.program = server.bin / "aenv"
        self.variables = {
            "XDG_CONFIG_HOME": str(config),
            "AENV_URL": server.url,
            "AENV_API_KEY": server.key,
            # Nothing listens there, so any request that obeyed this would fail.
            **dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], "http://127.0.0.1:1"),
        }

    def run(self, *arguments, status=0, **options):
        options = {"input": b"", "stdout": PIPE, "stderr": PIPE, "timeout": PATIENCE} | options
        done = subprocess.run(
            [self.program, *arguments], env=self.variables, check=False, **options
        )
        assert done.returncode == status, done.stderr
        return done

    def lines(self, *arguments, **options):
        return self.run(*arguments, **options).stdout.decode().splitlines()

    def json(self, *arguments, **options):
        return json.loads(self.run("--output", "json", *arguments, **options).stdout)

    def complaint(self, *arguments, status=1, **options):
        done = self.run(*arguments, status=status, **options)
        assert done.stdout == b""
        return done.stderr.decode()

    def spawn(self, *arguments):
        return subprocess.Popen([self.program, *arguments], env=self.variables, stdout=PIPE)


@pytest.fixture
def aenv(server, tmp_path):
    return Aenv(server, tmp_path)


def test_auth_saves_a_checked_key_for_its_own_url_alone(aenv, server, tmp_path):
    saved = tmp_path / "aenv/credentials.json"
    del aenv.variables["AENV_API_KEY"]
    assert "/var/lib/aenv/api-key" in aenv.complaint("list")
    assert "refused the API key" in aenv.complaint("auth", input=b"wrong\n")
    assert not saved.exists()

    aenv.run("auth", input=f"{server.key}\n".encode())
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    del aenv.variables["AENV_URL"]
    assert aenv.json("list") == []

    aenv.variables["AENV_URL"] = f"{server.url}/other"
    assert f"the saved one is for {server.url})" in aenv.complaint("list")
    aenv.variables["AENV_API_KEY"] = "wrong"
    assert "refused the API key" in aenv.complaint("list", "--url", server.url)
    assert aenv.json("list", "--url", server.url, "--api-key", server.key) == []
    assert "aenv-server serve" in aenv.complaint("list", "--url", "http://127.0.0.1:1")


def test_env_gives_a_shell_the_sdks_variables_unchanged(aenv, server):
    aenv.variables["AENV_API_KEY"] = AWKWARD
    script = aenv.run("env").stdout + b"/usr/bin/env -0"
    shell = subprocess.run(["/bin/sh"], input=script, env={}, stdout=PIPE, check=True)
    variables = dict(item.split("=", 1) for item in shell.stdout.decode().split("\0")[:-1])
    expected = server.sdk_variables | {"E2B_API_KEY": AWKWARD, "E2B_DOMAIN": "localhost"}
    assert variables.items() >= expected.items()
    assert int(variables["E2B_MAX_CONNECTIONS"]) > 512


def test_a_sandbox_is_started_forked_paused_snapshotted_and_deleted(aenv):
    label = f"a&b={AWKWARD}"
    [parent] = aenv.lines("start", "--timeout=2h", "--on-timeout=kill", "--metadata", label)
    [listed] = aenv.json("list", "--metadata", label)
    assert (listed["sandboxID"], listed["metadata"]) == (parent, {"a&b": AWKWARD})
    lifetime = datetime.fromisoformat(listed["endAt"]) - datetime.fromisoformat(listed["startedAt"])
    assert round(lifetime / timedelta(hours=1)) == 2
    assert aenv.json("list", "--metadata", "a&b=other") == []
    heading, row = aenv.lines("list")
    assert heading.split()[:3] == ["ID", "TEMPLATE", "STATE"]
    assert row.split()[:3] == [parent, "base", "running"] and "kill in " in row

    aenv.run("exec", parent[:4], "touch", "/tmp/mark")
    first, second = aenv.lines("fork", parent, "-n", "2", "--timeout", "1h")
    assert aenv.json("pause", "no/such", first, second, status=1) == [first, second]
    assert {it["sandboxID"] for it in aenv.json("list", "--state", "paused")} == {first, second}
    assert f"aenv resume {first}" in aenv.complaint("exec", first, "true", status=125)
    aenv.run("pause", second)
    aenv.run("resume", first, parent, "--timeout", "1h")

    assert aenv.lines("snapshot", first, "marked:v1") == ["marked:v1"]
    assert aenv.lines("list", "--snapshots")[1].split()[:2] == ["marked:v1", first]
    aenv.run("delete", first, second, parent)
    [copy] = aenv.lines("start", "marked:v1", "--timeout", "3600")
    aenv.run("exec", copy, "test", "-e", "/tmp/mark")

    assert "was not found" in aenv.complaint("delete", ""), "an unset variable matches nothing"
    assert "absent" in aenv.complaint("delete", "--snapshot", "absent", "marked:v1")
    assert "aenv list --snapshots" in aenv.complaint("start", "marked:v1")
    assert [it["sandboxID"] for it in aenv.json("list")] == [copy]


def test_exec_carries_arguments_bytes_and_status_unchanged(aenv):
    [box] = aenv.lines("start", "--timeout", "1h", "--env", "A=start", "--env", "B=start")
    words = [AWKWARD, "", "--help", "--"]
    printed = aenv.run("exec", box, "printf", r"%s\0", *words).stdout
    assert printed.decode().split("\0")[:-1] == words

    profile = "echo 'export C=login' > /etc/profile.d/c.sh"
    aenv.run("exec", "--user", "root", box, "--", "sh", "-c", profile)
    options = ["--cwd", "/etc", "--env", "B=exec"]
    script = 'cat; echo "$A $B $C $PWD $USER"; kill -KILL $$'
    said = aenv.lines("exec", box, *options, "sh", "-c", script, input=b"unasked", status=137)
    assert said == ["start exec login /etc user"]

    data = random.Random(0).randbytes(MIB)
    done = aenv.run("exec", "-i", box, "sh", "-c", "tee /dev/stderr; exit 7", input=data, status=7)
    assert (done.stdout, done.stderr) == (data, data)
    assert aenv.run("exec", "-i", box, "head", "-c", "3", input=data).stdout == data[:3]

    assert "not found" in aenv.complaint("exec", box, "absent", status=127)
    assert "nobody-here" in aenv.complaint("exec", "-u", "nobody-here", box, "true", status=125)


def test_a_command_ends_when_its_client_is_interrupted_or_unread(aenv):
    [box] = aenv.lines("start", "--timeout", "1h")
    stubborn = "trap '' TERM; sleep 9999 & echo $$ $!; wait"
    with aenv.spawn("exec", box, "sh", "-c", stubborn) as client:
        pids = client.stdout.readline().decode().split()
        client.send_signal(signal.SIGINT)
        assert client.wait(PATIENCE) == 130
    with aenv.spawn("exec", box, "sh", "-c", "echo $$; exec yes") as client:
        pids += client.stdout.readline().decode().split()
        client.stdout.close()
        assert client.wait(PATIENCE) == 141
    assert len(pids) == 3
    until_gone = "for pid; do while test -e /proc/$pid; do sleep 0.1; done; done"
    aenv.run("exec", box, "sh", "-c", until_gone, "sh", *pids)

    unread, pipe = os.pipe()
    os.close(unread)
    with open(pipe, "wb") as stdout:
        assert aenv.run("list", stdout=stdout).stderr == b""

    with aenv.spawn("exec", box, "sh", "-c", "echo started; sleep 9999") as client:
        assert client.stdout.readline() == b"started\n"
        aenv.run("delete", box)
        assert client.wait(PATIENCE) == 125
