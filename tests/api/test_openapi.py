"""The server against its own OpenAPI document, on requests that Schemathesis makes up."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness import PATIENCE
from harness.guest import create

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "ignored_auth",
]
# A boot takes seconds, and one valid request could start a hundred children.
SMALL = "[limits]\nmax_cpus = 1\nmax_memory_mib = 512"


def test_the_server_gives_the_committed_document(server):
    committed = Path(__file__).parents[2] / "docs/openapi.json"
    assert server.api.get("/openapi.json").text == committed.read_text()


# Schemathesis reuses what it sees in answers. With all routes at once, it would delete `base`.
# Nor is it let loose on registries, whose names it would make up.
LEFT_OUT = ["deleteTemplate", "pullImage", "pushImage", "startBuild"]
PARTS = {
    "made-up ids": [f"--exclude-operation-id={operation}" for operation in LEFT_OUT],
    "made-up names": ["--include-operation-id=deleteTemplate"],
    "a real sandbox": ["--include-path-regex={id}", "--exclude-operation-id=killSandbox"],
}


@pytest.mark.parametrize("part", PARTS)
def test_no_request_gets_a_5xx_or_an_answer_outside_the_document(server, tmp_path, part):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["--seed=1", "--max-examples=30", "--generation-database=none", "--no-color"]
    command += [f"--checks={','.join(CHECKS)}", f"--header=X-API-Key: {server.key}"]
    command += ["--phases=examples,coverage,fuzzing", f"--request-timeout={PATIENCE}"]
    # Those judge the generator, and one of them by the clock.
    command += ["--suppress-health-check=all"]
    with server.configured(SMALL):
        if part == "a real sandbox":
            settings = f'[parameters]\n"path.id" = "{create().sandbox_id}"'
            (tmp_path / "schemathesis.toml").write_text(settings)
        done = subprocess.run([*command, *PARTS[part]], cwd=tmp_path, check=False, timeout=PATIENCE)
    assert done.returncode == 0
