"""Clients that run as child processes, in this one's namespaces, which have no route out."""

import re
import subprocess

import pytest

from harness import PATIENCE


def run(command, variables):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run(
        command, check=False, env=variables, text=True, timeout=PATIENCE, **streams
    )
    print(result.stdout)
    if result.returncode != 0:
        pytest.fail(f"its status is {result.returncode}, and its output is below")
    return result.stdout


def run_node(node, file, variables):
    output = run([node, "--test-reporter=spec", file], variables)
    assert re.search(r" pass [1-9]", output) and " skipped 0" in output
