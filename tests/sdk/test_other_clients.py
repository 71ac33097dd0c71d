"""The clients that need a process of their own. Each runs a file of tests, and reports by status."""

import re
import sys
from pathlib import Path

import pytest

from harness.clients import run, run_node

HERE = Path(__file__).parent
TYPESCRIPT = sorted(path.name for path in (HERE / "typescript").glob("*.test.ts"))


def run_python(python, file, variables):
    output = run([python, "-B", HERE / "python" / file, "--verbose"], variables)
    assert re.search(r"^Ran [1-9]\d* tests? .*\n\nOK$", output, re.MULTILINE)


def test_the_old_python_sdk(clients, server, bare_environment):
    python = clients / "old-python/bin/python"
    run_python(python, "old_sdk.py", bare_environment | server.sdk_variables)


@pytest.mark.parametrize("file", TYPESCRIPT)
def test_the_typescript_sdk(node, typescript, server, bare_environment, file):
    run_node(node, typescript / file, bare_environment | server.sdk_variables)


def test_the_python_sdk_with_only_a_domain(tls, bare_environment):
    run_python(sys.executable, "over_tls.py", bare_environment | tls.variables)


def test_the_typescript_sdk_with_only_a_domain(node, typescript, tls, bare_environment):
    run_node(node, typescript / "over-tls.ts", bare_environment | tls.variables)
