"""Each snippet of the README runs as it is written, and each link of the manual leads somewhere."""

import os
import re
import subprocess
import sys

import httpx
import pytest

from harness import PATIENCE, host, wait_for
from harness.checkout import CHECKOUT, built
from harness.clients import run

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
# The first block has the two commands: the demo, which is run below, and all of these tests.
COMMANDS, SDK, SERVE, CLIENT = re.findall(
    r"^```\w+\n(.*?)^```", PAGES[0].read_text(), re.MULTILINE | re.DOTALL
)


@pytest.fixture
def newcomer(tmp_path, bare_environment):
    """The variables of someone whose home is `tmp_path`, once `cargo xtask setup` has run."""
    (cache := tmp_path / ".cache/aenv").mkdir(parents=True)
    (cache / "assets").symlink_to(os.environ["AENV_ASSETS"])
    (cache / "venv").symlink_to(sys.prefix)
    yield bare_environment
    host.run("rm", "-r", cache)


def test_the_demo_forks_sixteen_rollouts_and_leaves_nothing_running(newcomer, tmp_path):
    assert re.findall(r"^cargo xtask (\w+)", COMMANDS, re.MULTILINE) == ["demo", "test"]
    profile = os.path.basename(os.environ["AENV_BIN"])
    variables = newcomer | {"AENV_PROFILE": profile, "CARGO_MANIFEST_DIR": CHECKOUT / "xtask"}
    output = run([built("xtask"), "demo", "--no-setup"], variables)
    assert "Forked 16 children" in output and "Deleted all 17 sandboxes" in output
    assert not [it for it, _ in host.processes().values() if str(tmp_path) in " ".join(it)]


def test_a_server_is_started_used_by_the_command_line_and_the_sdk_and_stopped(newcomer, tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target/release").symlink_to(os.environ["AENV_BIN"])
    (tmp_path / "lib").mkdir()
    shell = ["bash", "-euo", "pipefail", "-c"]
    preamble = f'sudo() {{ "$@"; }}\ncd "{tmp_path}"\n'
    *use, stop = CLIENT.strip().splitlines()
    script = "\n".join([*use, '"$PYTHON" -c "$SDK"'])

    def is_healthy():
        assert server.poll() is None
        try:
            return httpx.get("http://127.0.0.1:8000/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    # Only the tests' own namespace sees this, so the default home is not the host's.
    host.run("mount", "--bind", tmp_path / "lib", "/var/lib")
    server = subprocess.Popen([*shell, preamble + SERVE], env=newcomer)
    try:
        wait_for("the server", is_healthy)
        output = run([*shell, preamble + script], newcomer | {"PYTHON": sys.executable, "SDK": SDK})
    finally:
        stopped = run([*shell, preamble + stop], newcomer)
        server.wait(PATIENCE)
        host.run("umount", "/var/lib")
        host.run("rm", "-r", tmp_path / "lib")
    assert (
        "GNU/Linux" in output and len(set(re.findall(r"^repo (\w+)$", output, re.MULTILINE))) == 16
    )
    assert "Stopped; sandboxes paused" in stopped


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def test_every_link_in_the_manual_has_its_target():
    def is_broken(page, path, anchor):
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    pattern = r"\]\((?!https?:)([^)#]*)#?([^)]*)\)"
    links = [(page, *link) for page in PAGES for link in re.findall(pattern, page.read_text())]
    assert len(links) > 100
    assert [link for link in links if is_broken(*link)] == []
