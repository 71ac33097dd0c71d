"""What the server says of its host."""

import json
import os
import subprocess

import pytest

from harness import host


def test_doctor_and_the_api_say_which_engine_and_export_and_why(server):
    node = server.api.get("/node").json()
    assert (node["engine"]["name"], node["diskExport"]["name"]) == (
        server.engine,
        server.disk_export,
    )
    flags = [f"--engine={server.engine}", f"--disk-export={server.disk_export}"]
    doctor = subprocess.run(
        server.command("doctor", *flags), check=False, capture_output=True, text=True
    )
    assert doctor.returncode == 0, doctor.stdout
    lines = {line[6:19].strip(): line[19:] for line in doctor.stdout.splitlines()}
    assert lines["engine"].startswith(f"{server.engine} {node['engineVersion']}")
    assert lines["disk export"].startswith(f"{server.disk_export}, because ")
    assert ", because " in lines["engine"]
    assert node["engine"]["reason"] and node["diskExport"]["reason"]


def test_doctor_reads_the_certificates_and_notes_a_taken_port_and_a_silent_etcd(server, tmp_path):
    def doctor(settings):
        (path := tmp_path / "aenv.toml").write_text(settings)
        flags = ["--config", path, f"--listen=127.0.0.1:{server.port}", f"--engine={server.engine}"]
        return subprocess.run(
            server.command("doctor", *flags), check=False, capture_output=True, text=True
        )

    noted = doctor(f'[cluster]\netcd = ["http://127.0.0.1:{host.free_port()}"]')
    assert noted.returncode == 0, noted.stdout
    assert (
        f"{server.port} is in use" in noted.stdout
        and "waits until one member answers" in noted.stdout
    )
    failed = doctor('[tls]\nlisten = "127.0.0.1:0"\ncertificate = "none.pem"\nkey = "none.key"')
    assert failed.returncode == 1 and "cannot read tls.certificate" in failed.stdout


def test_doctor_rehearses_a_sandbox_and_leaves_nothing_and_tells_no_secret(server, tmp_path):
    def held():
        return host.run("nft", "list", "tables"), host.links(), host.ublk_devices()

    before, secrets = held(), {"AENV_API_KEY": server.key, "AWS_SECRET_ACCESS_KEY": server.key}
    (settings := tmp_path / "aenv.toml").write_text(f'[limits]\ncgroup = "{server.cgroup.path}"')
    command = [server.bin / "aenv-server", "doctor", "--run", "--json", f"--home={tmp_path}/home"]
    command += [f"--engine={server.engine}", f"--disk-export={server.disk_export}"]
    done = subprocess.run(
        [*command, f"--config={settings}"],
        env=os.environ | secrets,
        check=False,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    timed = [it["name"] for it in report["checks"] if it["seconds"] and it["status"] == "ok"]
    assert timed == ["boot", "create", "disk", "fork", "pause", "resume", "way out", "isolation"]
    assert (report["engine"]["name"], report["diskExport"]) == (server.engine, server.disk_export)
    assert server.key not in done.stdout
    assert (held(), list(tmp_path.iterdir())) == (before, [settings])


@pytest.mark.parametrize(
    ("flag", "variables", "settings", "what"),
    [
        ("--listen=127.0.0.1:0", {}, "", None),
        ("--listen=0.0.0.0:0", {}, "", "a server that listens beyond loopback"),
        ("--listen=127.0.0.1:0", {"AENV_SERVICE": "1"}, "", "a service"),
        ("--listen=127.0.0.1:0", {}, '[cluster]\netcd = ["http://127.0.0.1:1"]', "a node of a"),
    ],
)
def test_without_kvm_only_a_lone_server_on_loopback_emulates_unasked(
    tmp_path, flag, variables, settings, what
):
    def doctor(*flags):
        hide_kvm = 'test ! -e /dev/kvm || mount --bind /dev/null /dev/kvm; exec "$@"'
        command = ["unshare", "--mount", "sh", "-c", hide_kvm, "sh", program, "doctor", *flags]
        command += [flag, f"--config={tmp_path}/aenv.toml", f"--home={tmp_path}/home"]
        return subprocess.run(
            command, env=os.environ | variables, check=False, capture_output=True, text=True
        ).stdout

    program = f"{os.environ['AENV_BIN']}/aenv-server"
    (tmp_path / "aenv.toml").write_text(settings)
    assert "note  engine       qemu" in doctor("--engine=qemu")
    found = doctor()
    if what:
        assert "FAIL  engine" in found and what in found and 'engine = "qemu"' in found
    else:
        assert "note  engine       qemu" in found
