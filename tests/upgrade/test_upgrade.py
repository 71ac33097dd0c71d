"""What the last release stored opens whole today, and what its manual shows still runs."""

import re
import shutil
import sys
from contextlib import ExitStack, nullcontext, suppress

import httpx
import pytest
from stock import Stock, assert_holds, run_release, switch_release, upgrade

from harness import wait_for
from harness.cli import Aenv
from harness.clients import run
from harness.cluster import Cluster
from harness.guest import connect, create, sh, start
from harness.readme import as_newcomer, serve_use_and_stop
from harness.server import assert_refused, own_server
from harness.stores import seaweedfs
from harness.volumes import new_volume, request_sandbox


def lists(server, sandbox):
    assert server.process.poll() is None
    with suppress(httpx.TransportError):
        return server.state_of(sandbox) == "running"


@pytest.mark.parametrize("backend", ["posix_fs", "oss"])
def test_a_server_takes_over_the_releases_home(backend, release, image, options, tmp_path):
    with ExitStack() as stack:
        store, settings = None, ""
        if backend == "oss":
            (folder := tmp_path / "store").mkdir()
            store = stack.enter_context(seaweedfs(folder))
            settings = f"[repository]\n{store.settings}"
        server = stack.enter_context(own_server(tmp_path, options, settings, start=False))
        run_release(server, release)
        server.start()
        stock = Stock(server, image, tmp_path)
        running = set(server.vmms())

        # The release's VMs and its storage process go on under today's server.
        # With a bucket that is down, it still serves the sandboxes that it has.
        with store.gate.watching(lambda _: 503) if store else nullcontext():
            switch_release(server)
            wait_for("it to list them", lambda: lists(server, stock.running))
        wait_for("it to be ready", server.is_healthy)
        assert running <= set(server.vmms())
        stock.check_records()
        stock.check_sandboxes()

        # Then all is read back by today's storage process, with nothing cached.
        server.stop()
        shutil.rmtree(server.home / "cache")
        server.start()
        stock.check_sandboxes()
        stock.check_templates()
        stock.check_restore()


def test_a_template_of_the_release_is_called_old_until_it_is_built_again(
    release, image, options, tmp_path
):
    def outdated():
        rows = Aenv(server, tmp_path).lines("template", "list")
        return [row for row in rows if "outdated: rebuild it" in row]

    with own_server(tmp_path, options, start=False) as server:
        run_release(server, release)
        server.start()
        Aenv(server, tmp_path).run("pull", image)
        upgrade(server)
        (row,) = outdated()
        assert image in row

        # Its envd cannot resume a stream, but the retired server carries that all the same.
        job = start(old := create(image), "cat $(mkfifo gate; echo gate)")
        upgrade(server)
        sh(old, "until [ -e gate ]; do :; done; echo carried >gate")
        assert job.wait().stdout == "carried\n" and server.detail(old)["sound"]

        new_volume(server, "data").write_file("/file", "mounted")
        refused = request_sandbox(server, ("data", "/data"), templateID=image)
        assert_refused(refused, 400, "build the template again")

        Aenv(server, tmp_path).run("pull", "--update", image)
        assert not outdated()
        assert sh(create(image, volume_mounts={"/data": "data"}), "cat /data/file") == "mounted"


def test_a_cluster_is_upgraded_one_part_at_a_time(release, image, options, tmp_path_factory):
    with Cluster(tmp_path_factory, options, "lease_seconds = 60") as cluster:
        cluster.start_stores()
        cluster.before_start = lambda part: run_release(part, release)
        first, second = cluster.add_node(), cluster.add_node()
        scheduler, gateway = cluster.add("scheduler"), cluster.add("gateway")
        cluster.await_ready()
        with gateway.as_the_sdks():
            stock = Stock(gateway, image, tmp_path_factory.mktemp("aenv"))

            def drain(node):
                moved = gateway.api.post(f"/nodes/{node.id}/drain").raise_for_status().json()
                gateway.api.delete(f"/nodes/{node.id}/drain").raise_for_status()
                assert moved["failed"] == {}

            upgrade(first)
            cluster.await_ready()
            stock.check_records()
            # Every sandbox moves to today's node, and then back to the release's.
            for node in [second, first]:
                drain(node)
                assert_holds(stock.running, "running")
            stock.check_sandboxes()

            for part in [scheduler, second, gateway]:
                upgrade(part)
                cluster.await_ready()
                assert_holds(stock.running, "running")
                sandbox = create()
                assert sh(sandbox, "echo new") == "new"
                sandbox.kill()
            stock.check_sandboxes()
            stock.check_templates()
            stock.check_restore()


def test_the_releases_readme_runs_as_it_is_written(release, bare_environment, tmp_path):
    with as_newcomer(tmp_path):
        serve_use_and_stop(release / "source/README.md", bare_environment, tmp_path)


def test_the_releases_examples_and_client_run_on_its_upgraded_home(
    release, options, node, typescript, bare_environment, tmp_path
):
    examples = release / "source/docs/examples"
    with own_server(tmp_path, options, start=False) as server:
        run_release(server, release)
        server.start()
        aenv = Aenv(server, tmp_path)
        [old] = aenv.lines("start", "base")
        upgrade(server)

        variables = bare_environment | server.sdk_variables
        for script, expected in [
            ("fork_rollouts.py", "Forked 16 children"),
            ("rl/rollouts.py", "starts with: FAILED"),
            ("rl/tree_search.py", "Solved by: hour, digits, sum"),
        ]:
            assert expected in run([sys.executable, "-B", examples / script], variables)
        output = run([node, shutil.copy(examples / "quickstart.mts", typescript)], variables)
        assert len(re.findall("Once upon a time", output)) == 4

        [child] = aenv.lines("fork", old)
        assert aenv.lines("exec", child, "echo", "forked") == ["forked"]


def test_a_snapshot_from_the_release_is_pushed_without_its_sandboxs_variables(
    release, image, registry, options, tmp_path
):
    with own_server(tmp_path, options, start=False) as server:
        run_release(server, release)
        server.start()
        aenv = Aenv(server, tmp_path)
        aenv.run("pull", image)
        sandbox = create(image, envs={"API_KEY": "hunter2"})
        aenv.run("snapshot", sandbox.sandbox_id, "keyed")
        (tmp_path / "Dockerfile").write_text("FROM keyed\nRUN true")
        aenv.run("build", tmp_path, "--tag=on-keyed")
        sandbox.pause()

        upgrade(server)
        aenv = Aenv(server, tmp_path)
        aenv.run("snapshot", connect(sandbox).sandbox_id, "later")
        aenv.run("build", tmp_path, "--tag=on-keyed")
        for name in ["keyed", "later", "on-keyed"]:
            aenv.run("push", name, f"{registry.direct}/{name}:1")
            assert registry.variables(f"{name}:1") == ["FROM=image"]
        assert sh(connect(sandbox), "echo $API_KEY") == "hunter2"
