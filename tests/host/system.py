"""The production lab's own system, beside which the tests run."""

import subprocess
from pathlib import Path

from harness import PATIENCE, host

ROOT = Path("/proc/1/root")


def on_system(*command, status=0, under=()):
    """`under` is a program of the lab's own, with its arguments, that is to run the command."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(
        [*under, "on-system", *command], text=True, timeout=PATIENCE, check=False, **streams
    )
    assert status in (None, done.returncode), done.stdout
    return done.stdout


def systemctl(*arguments):
    return on_system("systemctl", *arguments).strip()


def vmms():
    return {pid for pid, (words, _) in host.processes().items() if words[0] == "/firecracker"}


def other_firecracker(version, folder):
    """Copies the system's Firecracker to its `folder`, changed to say that it is `version`."""
    own = on_system("firecracker", "--version").split()[1].removeprefix("v")
    assert len(own) == len(version)
    (target := ROOT / folder.lstrip("/")).mkdir(parents=True, exist_ok=True)
    for name in ["firecracker", "jailer"]:
        program = (ROOT / "usr/local/bin" / name).read_bytes()
        (target / name).write_bytes(program.replace(own.encode(), version.encode()))
        (target / name).chmod(0o755)
    return f"{folder}/firecracker"
