"""Which Firecracker a node uses, for new guests and for the snapshots of another version."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

from system import ROOT, on_system, other_firecracker, systemctl, vmms

from harness import wait_for
from harness.guest import ask, connect, create, sh, start_keeper

SETTINGS = ROOT / "etc/aenv/aenv.toml"
# Clears the bit of CPUID that stands for MOVBE.
TEMPLATE = {
    "cpuid_modifiers": [
        {
            "leaf": "0x1",
            "subleaf": "0x0",
            "flags": 0,
            "modifiers": [{"register": "ecx", "bitmap": f"0b{'x' * 9}0{'x' * 22}"}],
        }
    ]
}


@contextmanager
def with_settings(top):
    usual = SETTINGS.read_text()
    SETTINGS.write_text(f"{top}\n{usual}")
    try:
        systemctl("restart", "aenv")
        yield
    finally:
        SETTINGS.write_text(usual)
        systemctl("restart", "aenv")


def test_the_pinned_firecracker_beats_one_on_the_path(service):
    other_firecracker("1.13.1", "/opt/stray")
    pinned = ROOT / f"opt/pinned/firecracker-v1.16.1-{1:016x}"
    shutil.copytree(ROOT / "usr/local/bin", pinned, symlinks=True)
    command = ["env", "PATH=/opt/stray:/usr/local/bin:/usr/sbin:/usr/bin", "aenv-server", "doctor"]
    assert "engine       firecracker 1.16.1" in on_system(
        *command, "--assets=/opt/pinned", status=None
    )
    assert "Firecracker 1.13.1 is not supported" in on_system(*command, status=1)


def test_a_snapshot_is_restored_by_its_own_version_with_its_own_cpu_template(service):
    old = other_firecracker("1.15.9", "/opt/earlier")
    (ROOT / "etc/aenv/cpu.json").write_text(json.dumps(TEMPLATE))
    has_movbe = "grep -c movbe /proc/cpuinfo || true"
    with with_settings(f'firecracker = "{old}"\ncpu_template = "cpu.json"'):
        sandbox = create()
        assert sh(sandbox, has_movbe) == "0"
        start_keeper(sandbox)
        ask(sandbox, "(secret := 'kept')")
        sandbox.pause()
    shutil.rmtree(ROOT / "opt/earlier")
    assert service.api.get("/node").json()["engineVersion"] != "1.15.9"

    for _ in range(2):
        assert ask(connect(sandbox), "secret") == "kept"
        wait_for("other VMs to go", lambda: len(vmms()) == 1)
        assert b"1.15.9" in Path(f"/proc/{min(vmms())}/exe").read_bytes()
        sandbox.pause()
    assert sh(create(), has_movbe) == "1"
