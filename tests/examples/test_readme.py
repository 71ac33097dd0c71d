"""Each snippet of the README runs as it is written, and each link of the manual leads somewhere."""

import os
import re

import pytest

from harness import host
from harness.checkout import CHECKOUT, built
from harness.clients import run
from harness.readme import as_newcomer, serve_use_and_stop, snippets

PAGES = [
    CHECKOUT / "README.md",
    *sorted((CHECKOUT / "docs").glob("*.md")),
    CHECKOUT / "CHANGELOG.md",
]
# The first block has the two commands: the demo, which is run below, and all of these tests.
COMMANDS = snippets(PAGES[0])[0]


@pytest.fixture
def newcomer(tmp_path, bare_environment):
    """The variables of someone whose home is `tmp_path`, once `cargo xtask setup` has run."""
    with as_newcomer(tmp_path):
        yield bare_environment


def test_the_demo_forks_sixteen_rollouts_and_leaves_nothing_running(newcomer, tmp_path):
    assert re.findall(r"^cargo xtask (\w+)", COMMANDS, re.MULTILINE) == ["demo", "test"]
    profile = os.path.basename(os.environ["AENV_BIN"])
    variables = newcomer | {"AENV_PROFILE": profile, "CARGO_MANIFEST_DIR": CHECKOUT / "xtask"}
    output = run([built("xtask"), "demo", "--no-setup"], variables)
    assert "Forked 16 children" in output and "Deleted all 17 sandboxes" in output
    assert not [it for it, _ in host.processes().values() if str(tmp_path) in " ".join(it)]


def test_a_server_is_started_used_by_the_command_line_and_the_sdk_and_stopped(newcomer, tmp_path):
    serve_use_and_stop(PAGES[0], newcomer, tmp_path)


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
