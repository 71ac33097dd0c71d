"""What a workload changes in its own machine stays as it left it, and breaks no command."""

from datetime import UTC, datetime

from harness.guest import connect, create, fork, sh


def year(sandbox):
    return int(sh(sandbox, "date -u +%Y"))


def test_a_clock_that_was_set_keeps_its_offset(server):
    source = create()
    sh(source, "date -s 2001-06-01", user="root")
    (child,) = fork(source, 1)
    assert year(source) == 2001
    source.create_snapshot()
    assert year(source) == 2001
    server.api.get("/diff", params={"from": "base", "to": source.sandbox_id}).raise_for_status()
    assert year(source) == 2001
    source.pause()
    assert year(connect(source)) == 2001
    assert year(child) >= datetime.now(UTC).year - 1, "a new sandbox starts with the host's time"


def test_commands_run_without_dev_null(server):
    sandbox = create()
    sh(sandbox, "rm /dev/null", user="root")
    assert sh(sandbox, "cat; echo runs").endswith("runs")
