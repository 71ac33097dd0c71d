"""A fleet whose hosts differ in a way that only their engines find out."""

import os
import shutil

import pytest

from harness.cluster import Cluster
from harness.guest import ask, create, snapshot, start_keeper
from harness.server import assert_refused

# Has another patch level, and gives its guests a device whose state no other QEMU can load.
ODD_QEMU = """#!/bin/sh
if [ "$1" = --version ]; then {qemu} --version | sed -E '1s/(version [0-9]+[.][0-9]+[.])/\\199/'
else exec {qemu} "$@" -device i8042; fi
"""


def test_a_snapshot_that_one_engine_refuses_starts_on_a_node_that_fits(
    tmp_path_factory, tmp_path, options
):
    if options.engine != "qemu":
        pytest.skip("its odd host is played by a QEMU")
    wrapper = tmp_path / "qemu-system-x86_64"
    wrapper.write_text(ODD_QEMU.format(qemu=shutil.which(wrapper.name)))
    wrapper.chmod(0o755)

    with Cluster(tmp_path_factory, options, "lease_seconds = 60") as cluster:
        cluster.start_stores()
        cluster.before_start = lambda node: node.variables.update(
            PATH=f"{tmp_path}:{os.environ['PATH']}"
        )
        odd = cluster.add_node()
        cluster.before_start = lambda _: None
        plain = cluster.add_node()
        cluster.add("scheduler")
        gateway = cluster.add("gateway")
        cluster.await_ready()

        source = create(**odd.sdk_options)
        start_keeper(source)
        ask(source, "(secret := 'odd')")
        snapshot(source, "odd")
        answer = plain.api.post("/sandboxes", json={"templateID": "odd"})
        assert_refused(answer, 400, "this node's engine refuses it")

        # The more that the odd node runs, the sooner the other one is tried first.
        for _ in range(3):
            sandbox = create("odd", **gateway.sdk_options)
            assert (ask(sandbox, "secret"), cluster.node_of(sandbox)) == ("odd", odd)
        gateway.delete_all()
