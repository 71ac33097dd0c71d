"""What the server says of its host."""

import subprocess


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
