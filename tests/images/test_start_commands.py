"""A template's service runs after each boot, and not only in the memory that its build saved."""

from e2b import Template

from harness.guest import connect, create, doom, fork
from harness.server import assert_refused

# Only memory has /dev/shm, so what is there was made since the last boot.
START = "test ! -e /var/tmp/broken && sleep 1 && echo $GREETING >/dev/shm/served && sleep infinity"
READY = "test -e /dev/shm/served"


def test_each_boot_runs_the_start_command_and_waits_until_it_is_ready(server):
    recipe = Template().from_base_image().set_envs({"GREETING": "hello"})
    Template.build(recipe.set_start_cmd(START, READY), "service")

    def assert_serves(sandbox):
        assert sandbox.files.read("/dev/shm/served") == "hello\n"

    assert_serves(sandbox := create("service", memory_mb=768))
    sandbox.pause(mode="filesystem")
    assert_serves(connect(sandbox))
    assert_serves(create(sandbox.create_snapshot(mode="filesystem").snapshot_id))
    doom(sandbox, "sync; echo b >/proc/sysrq-trigger")
    server.ending(sandbox)
    server.restore(sandbox).raise_for_status()
    assert_serves(sandbox)

    sandbox.files.write("/var/tmp/broken", "")
    broken = sandbox.create_snapshot().snapshot_id
    answer = server.api.post("/sandboxes", json={"templateID": broken, "memoryMB": 512})
    assert_refused(answer, 400, "the start command failed")

    # Where only a boot leads to the files, they stay within reach.
    disk = sandbox.create_snapshot(mode="filesystem").snapshot_id
    sandbox.pause(mode="filesystem")
    for booted in [create(disk), *fork(sandbox, 1), connect(sandbox)]:
        assert booted.files.exists("/var/tmp/broken")
        warnings = server.api.get(f"/v2/sandboxes/{booted.sandbox_id}/logs?level=warn").text
        assert "without its template's service" in warnings
