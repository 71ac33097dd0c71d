"""What the server says of its host."""

import subprocess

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
    assert f"{server.port} is in use" in noted.stdout and "takes no connections" in noted.stdout
    failed = doctor('[tls]\nlisten = "127.0.0.1:0"\ncertificate = "none.pem"\nkey = "none.key"')
    assert failed.returncode == 1 and "cannot read tls.certificate" in failed.stdout
